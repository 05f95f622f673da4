package redisstore

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

var (
	//go:embed rules.lua
	rulesSource string
	//go:embed apply.lua
	applySource string

	plainScript = newScript(rulesSource + applySource)
	verbNames   = map[dedup.Verb]any{
		dedup.Claim: "claim", dedup.Renew: "renew", dedup.Complete: "complete",
		dedup.Release: "release", dedup.Read: "read", dedup.Forget: "forget",
	}
	errUnexpected = errors.New("redisstore: unexpected reply from Redis")
)

type script struct{ source, hash any }

func newScript(source string) script { return script{source, redis.NewScript(source).Hash()} }

// maxRounds covers an operation that goes each way in turn, and once finds that
// the server has forgotten the script.
const maxRounds = 4

// way is how an operation is sent. One that gets no verdict goes again in a later way.
type way uint8

const (
	bySet    way = iota // a conditional SET, if there is one for it
	gathered            // a script call that it may share
	alone               // a script call of its own
	byPTTL              // for a Read that only asks whether the key exists
)

// step is an operation on its way to Redis.
type step struct {
	op      *dedup.Op
	reply   *dedup.Reply
	key     string
	way     way
	buckets bucketUse
}

// round is one pipeline. In it, a claim is a plain SET, and so is a completion
// without data if the server can compare and set. Other operations on the caller's
// own claims share one script call. That settles nearly everything; the rest is
// left in again.
type round struct {
	store      *Store
	sendSource bool
	again      []step
}

// command is a command in a pipeline, with the steps that it serves.
type command struct {
	cmd   redis.Cmder
	steps []step
}

func (s *Store) applyOn(ctx context.Context, server redis.UniversalClient, steps []step) {
	r := round{store: s}
	for n := 0; n < maxRounds && len(steps) > 0; n++ {
		r.again = nil
		r.run(ctx, server, steps)
		steps = r.again
	}
	for _, step := range steps {
		*step.reply = dedup.Reply{Err: errors.New("redisstore: Redis keeps forgetting the script")}
	}
}

func (r *round) run(ctx context.Context, server redis.UniversalClient, steps []step) {
	commands := make([]command, 0, len(steps))
	gather, plainClaims := !r.store.sharded.Load(), !r.store.noSetNXGet.Load()
	// Among other work, a completion without data often clears published outputs. A SET
	// would miss that record, and the whole batch would wait for a second round.
	plainCompletions := !r.store.noSetIfEq.Load() && !slices.ContainsFunc(steps, needsScript)
	var groups [][]step // of one verb and TTL each
	for i, step := range steps {
		switch verb := step.op.Verb; {
		case step.way == byPTTL:
			commands = append(commands, command{redis.NewIntCmd(ctx, "pttl", step.key), steps[i : i+1]})
		case step.buckets != ignoreBuckets && gather && step.way != alone && r.store.compact.mayGather(verb):
			groups = join(groups, step, len(steps)-i)
		case step.buckets != ignoreBuckets:
			commands = append(commands, r.script(ctx, steps[i:i+1]))
		case verb == dedup.Claim && plainClaims && step.way == bySet:
			cmd := redis.NewStringCmd(ctx, "set", step.key, valueOf(step.op), "nx", "get", "px", millis(step.op.TTL))
			commands = append(commands, command{cmd, steps[i : i+1]})
		case verb == dedup.Complete && plainCompletions && step.way == bySet:
			cmd := redis.NewBoolCmd(ctx, "set", step.key, bareDone, "ifeq", encode(claimedTag, step.op.Owner, nil), "px", millis(step.op.TTL))
			commands = append(commands, command{cmd, steps[i : i+1]})
		case gather && step.way != alone && verb != dedup.Claim && verb != dedup.Forget:
			groups = join(groups, step, len(steps)-i)
		default:
			commands = append(commands, r.script(ctx, steps[i:i+1]))
		}
	}
	for _, group := range groups {
		commands = append(commands, r.script(ctx, group))
	}

	unreplicated := r.send(ctx, server, commands)
	for _, c := range commands {
		switch cmd := c.cmd.(type) {
		case *redis.StringCmd:
			r.readClaim(cmd, c.steps[0])
		case *redis.BoolCmd:
			r.readCompletion(cmd, c.steps[0])
		case *redis.IntCmd:
			readLook(cmd, c.steps[0])
		case *redis.SliceCmd:
			r.readScript(cmd, c.steps)
		}
	}
	for _, step := range steps {
		if unreplicated != nil && step.reply.Applied {
			*step.reply = dedup.Reply{Err: unreplicated}
		}
	}
}

// needsScript reports whether no server has a SET for s.
func needsScript(s step) bool { return s.op.Verb != dedup.Claim && !bareCompletion(s.op) }

// join adds s to the group with its verb and TTL. A new group has room for most.
func join(groups [][]step, s step, most int) [][]step {
	for i, group := range groups {
		if first := group[0].op; first.Verb == s.op.Verb && first.TTL == s.op.TTL && group[0].buckets == s.buckets {
			groups[i] = append(group, s)
			return groups
		}
	}
	if len(groups) > 0 {
		most = 1
	}
	return append(groups, append(make([]step, 0, most), s))
}

// send leaves each command's result in it. It returns an error if too few
// replicas have the writes.
func (r *round) send(ctx context.Context, server redis.UniversalClient, commands []command) error {
	config := &r.store.config
	writes := func(c command) bool { return c.steps[0].op.Verb != dedup.Read }
	replicated := config.Replicas > 0 && slices.ContainsFunc(commands, writes)
	if len(commands) == 1 && !replicated {
		// An asynchronous client returns nil at once, and sets the error itself later.
		if err := server.Process(ctx, commands[0].cmd); err != nil {
			commands[0].cmd.SetErr(err)
		}
		return nil
	}
	pipe := server.Pipeline()
	for _, c := range commands {
		_ = pipe.Process(ctx, c.cmd) // only queues it
	}
	var wait *redis.IntCmd
	if replicated {
		wait = redis.NewIntCmd(ctx, "wait", config.Replicas, millis(config.ReplicaTimeout))
		_ = pipe.Process(ctx, wait)
	}
	if _, err := pipe.Exec(ctx); err != nil && !errors.As(err, new(redis.Error)) {
		for _, c := range commands { // one that was never answered must not pass for empty
			if c.cmd.Err() == nil {
				c.cmd.SetErr(err)
			}
		}
	}
	switch {
	case wait == nil:
	case wait.Err() != nil:
		return describe(wait.Err())
	case wait.Val() < int64(config.Replicas):
		return fmt.Errorf("redisstore: %d of %d replicas had the write after %v", wait.Val(), config.Replicas, config.ReplicaTimeout)
	}
	return nil
}

func (r *round) script(ctx context.Context, steps []step) command {
	script, argsOf := plainScript, plainArgs
	if steps[0].buckets != ignoreBuckets {
		script, argsOf = compactScript, r.store.compact.args
	}
	args := argsOf(steps)
	args[0], args[1] = "evalsha", script.hash
	if r.sendSource {
		args[0], args[1] = "eval", script.source
	}
	cmd := redis.NewSliceCmd(ctx, args...)
	cmd.SetFirstKeyPos(3)
	return command{cmd, steps}
}

// plainArgs returns a call of apply.lua, with its first two words left blank.
func plainArgs(steps []step) []any {
	args := make([]any, 3+len(steps), 5+3*len(steps))
	args[2] = len(steps)
	args = append(args, verbNames[steps[0].op.Verb], millis(steps[0].op.TTL))
	for i, step := range steps {
		args[3+i] = step.key
		args = append(args, encode(claimedTag, step.op.Owner, nil), valueOf(step.op))
	}
	return args
}

func (r *round) readClaim(cmd *redis.StringCmd, s step) {
	value, err := cmd.Result()
	switch {
	case errors.Is(err, redis.Nil):
		s.reply.Applied = true
	case err != nil && redis.HasErrorPrefix(err, "syntax error"):
		r.store.noSetNXGet.Store(true)
		r.repeat(s, alone)
	case err != nil:
		s.reply.Err = describe(err)
	default:
		*s.reply = decode(value)
		if found := s.reply.Record; found.State == dedup.Claimed && found.Owner == s.op.Owner {
			r.repeat(s, alone) // a repeat of ours, whose TTL must start over
		}
	}
}

func (r *round) readCompletion(cmd *redis.BoolCmd, s step) {
	set, err := cmd.Result()
	switch refusal, refused := errors.AsType[redis.Error](err); {
	case refused && strings.HasPrefix(refusal.Error(), "ERR "): // Servers word an unknown option differently.
		r.store.noSetIfEq.Store(true)
		r.repeat(s, gathered)
	case err != nil:
		s.reply.Err = describe(err)
	case set:
		s.reply.Applied = true
	default: // It did not find its own bare claim, but may apply all the same.
		r.repeat(s, gathered)
	}
}

func (r *round) readScript(cmd *redis.SliceCmd, steps []step) {
	results, err := cmd.Result()
	switch {
	case err == nil:
		if len(results) != len(steps) {
			err = errUnexpected
		}
	case redis.HasErrorPrefix(err, "NOSCRIPT"):
		r.sendSource = true
		r.again = append(r.again, steps...)
		return
	case redis.HasErrorPrefix(err, "CROSSSLOT"):
		r.store.sharded.Store(true) // a cluster behind one address
		r.again = append(r.again, steps...)
		return
	}
	for i, s := range steps {
		if err != nil {
			*s.reply = dedup.Reply{Err: describe(err)}
			continue
		}
		*s.reply = replyOf(results[i])
		if !s.reply.Applied && s.reply.Err == nil && s.reply.Record.State == dedup.Absent && len(steps) > 1 {
			r.repeat(s, alone)
		}
	}
}

func (r *round) repeat(s step, way way) {
	s.way = way
	r.again = append(r.again, s)
}

// replyOf reads one element of the script's reply.
func replyOf(result any) dedup.Reply {
	switch result := result.(type) {
	case int64:
		return dedup.Reply{Applied: result == 1}
	case error:
		return dedup.Reply{Err: describe(result)}
	case []any:
		if len(result) == 2 {
			value, _ := result[0].(string)
			ttl, _ := result[1].(int64)
			reply := decode(value)
			reply.Record.TTL = time.Duration(max(ttl, 0)) * time.Millisecond
			return reply
		}
	}
	return dedup.Reply{Err: errUnexpected}
}

func millis(d time.Duration) int64 {
	return int64((d + time.Millisecond - 1) / time.Millisecond)
}
