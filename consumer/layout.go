package consumer

import (
	"context"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// maxLayoutNotes bounds the reading of a queue that should hold one.
const maxLayoutNotes = 1000

// layoutChange is what an elected replica must see to before it takes messages. With
// another number of partitions, or none, a key's new messages would overtake its old ones.
type layoutChange struct {
	undrained []int
}

func layoutNote(partitions int) string {
	return fmt.Sprintf(`{"version":1,"partitions":%d}`, partitions)
}

// changeLayout takes a step towards this replica's number of partitions, and reports
// whether that is now in force.
func (r *replica) changeLayout() (done bool, err error) {
	if r.change == nil {
		r.change, err = r.planChange()
		if err != nil {
			return false, err
		}
	}
	var undrained []int
	for _, partition := range r.change.undrained {
		drained, err := r.drain(partition)
		if err != nil {
			return false, err
		}
		if !drained {
			undrained = append(undrained, partition)
		}
	}
	r.change.undrained = undrained
	if len(undrained) > 0 || !r.writeNote() {
		return false, nil
	}
	r.change = nil
	return true, nil
}

func (r *replica) planChange() (*layoutChange, error) {
	change := &layoutChange{}
	unchanged, err := r.takeNotes()
	if unchanged || err != nil {
		return change, err
	}
	existing, err := r.sub.countPartitions(r.alive, r.conn)
	for i := range existing {
		change.undrained = append(change.undrained, i)
	}
	return change, err
}

// takeNotes empties the layout queue, and reports whether the partitions are known to
// have been filled as this replica would. Should it crash now, the next one finds no
// note, and that only makes it wait until they are empty.
func (r *replica) takeNotes() (unchanged bool, err error) {
	if r.sub.partitions == 0 {
		return false, nil // It adds nothing to the partitions, so a note stays true.
	}
	notes := map[string]bool{}
	err = r.request(r.control, func(ch *amqp.Channel) error {
		for range maxLayoutNotes {
			note, found, err := ch.Get(r.sub.Layout(), true)
			if err != nil || !found {
				return err
			}
			notes[string(note.Body)] = true
		}
		return nil
	})
	return len(notes) == 1 && notes[layoutNote(r.sub.partitions)], err
}

// writeNote reports whether the broker has a note of this replica's layout, if it needs one.
func (r *replica) writeNote() bool {
	if r.sub.partitions == 0 {
		return true
	}
	if r.sub.copier.blocked() != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(r.stopping, copyPatience)
	defer cancel()
	note := amqp.Publishing{DeliveryMode: amqp.Persistent, ContentType: "application/json", Body: []byte(layoutNote(r.sub.partitions))}
	return r.sub.copier.deliver(ctx, ctx, &rabbit.Outgoing{Key: r.sub.Layout(), Publishing: note}) == nil
}

// drain takes a step towards an empty partition, and reports whether it is one. AMQP
// does not count messages in hand, so only a queue with no consumer is known to be
// empty. The other replicas see that nobody sorts, and let go of each as it runs dry.
func (r *replica) drain(partition int) (drained bool, err error) {
	state, err := r.inspect(r.control, r.sub.Partition(partition))
	switch session := r.held[partition]; {
	case err != nil:
		return false, err
	case state.Messages+state.Consumers == 0:
		return true, nil
	case session == nil && state.Consumers == 0:
		_, err = r.takeIfFree(partition)
	case session != nil && r.ranDry(partition, state):
		session.stop()
	}
	return false, err
}
