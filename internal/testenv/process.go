// Package testenv starts real servers, privately and on loopback, for tests,
// benchmarks and examples. Missing programs are installed by scripts/tool.
package testenv

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// TB is the part of testing.TB that this package needs. [Scope] implements it
// for servers that outlive one test.
type TB interface {
	Helper()
	Cleanup(func())
	Fatalf(format string, args ...any)
}

func must(t TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("testenv: %v", err)
	}
}

// Root returns the repository's top folder.
func Root() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(file), "..", "..")
}

// Tool returns the path of a program. DEDUP_VERSION_<NAME> in the environment,
// such as DEDUP_VERSION_REDIS_SERVER=7.0, picks its version.
func Tool(t TB, name string) string {
	t.Helper()
	version := os.Getenv("DEDUP_VERSION_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_")))
	cmd := exec.Command(filepath.Join(Root(), "scripts", "tool"), name, version)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("testenv: cannot find or install %s: %v", name, err)
	}
	return strings.TrimSpace(string(out))
}

// Dir returns a new folder that is removed when t ends.
func Dir(t TB) string {
	dir, err := os.MkdirTemp("", "dedup-")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// Addr returns a free loopback address. The port is below the range that the
// kernel hands to clients, and is reserved against other tests by holding its
// UDP twin, so it stays free while its server restarts.
func Addr(t TB) string {
	for range 1000 {
		addr := fmt.Sprintf("127.0.0.1:%d", 10000+rand.IntN(20000))
		reservation, err := net.ListenPacket("udp", addr)
		if err != nil {
			continue
		}
		t.Cleanup(func() { _ = reservation.Close() })
		if listener, err := net.Listen("tcp", addr); err == nil {
			must(t, listener.Close())
			return addr
		}
	}
	t.Fatalf("testenv: no free port")
	return ""
}

// Listening returns a check that something listens on addr.
func Listening(addr string) func() error {
	return func() error {
		conn, err := net.DialTimeout("tcp", addr, time.Second)
		if err == nil {
			err = conn.Close()
		}
		return err
	}
}

// Port returns the port of addr.
func Port(addr string) string { return addr[strings.LastIndexByte(addr, ':')+1:] }

// Await calls check until it succeeds, and fails t if that takes past limit.
func Await(t TB, limit time.Duration, what string, check func() error) {
	t.Helper()
	_, err := backoff.Retry(context.Background(), func() (struct{}, error) { return struct{}{}, check() },
		backoff.WithBackOff(&backoff.ExponentialBackOff{InitialInterval: 5 * time.Millisecond, Multiplier: 1.5, MaxInterval: 200 * time.Millisecond}),
		backoff.WithMaxElapsedTime(limit))
	if err != nil {
		t.Fatalf("testenv: waiting for %s: %v", what, err)
	}
}

// Process is a child process that can be stopped and started again. It is
// killed when its test ends, or when this process dies.
type Process struct {
	Path  string
	Args  []string
	Env   []string     // added to this process's
	Ready func() error // polled by Start, if set
	User  *syscall.Credential

	t   TB
	log string

	mu     sync.Mutex
	cmd    *exec.Cmd
	exited chan struct{}
}

// Run starts p for the length of t.
func Run(t TB, p *Process) *Process {
	t.Helper()
	p.t, p.log = t, filepath.Join(Dir(t), "output.log")
	t.Cleanup(p.Kill)
	p.Start()
	return p
}

// Start starts the process again, and waits until it is ready.
func (p *Process) Start() {
	p.t.Helper()
	log, err := os.OpenFile(p.log, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	must(p.t, err)
	defer log.Close()

	cmd, exited := exec.Command(p.Path, p.Args...), make(chan struct{})
	cmd.Env, cmd.Dir = append(os.Environ(), p.Env...), os.TempDir()
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = childAttributes(p.User)
	must(p.t, cmd.Start())
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	p.mu.Lock()
	p.cmd, p.exited = cmd, exited
	p.mu.Unlock()

	if p.Ready != nil {
		Await(p.t, 3*time.Minute, filepath.Base(p.Path), func() error {
			select {
			case <-exited:
				return backoff.Permanent(errors.New("it exited:\n" + p.Output()))
			default:
				return p.Ready()
			}
		})
	}
}

func (p *Process) current() (*exec.Cmd, chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.cmd, p.exited
}

// PID returns the ID of the latest run.
func (p *Process) PID() int {
	cmd, _ := p.current()
	return cmd.Process.Pid
}

// Exited is closed when the latest run ends.
func (p *Process) Exited() <-chan struct{} {
	_, exited := p.current()
	return exited
}

// Running reports whether the latest run has yet to end.
func (p *Process) Running() bool {
	cmd, exited := p.current()
	select {
	case <-exited:
		return false
	default:
		return cmd != nil
	}
}

// Signal signals the process and its children.
func (p *Process) Signal(signal syscall.Signal) {
	if p.Running() {
		_ = syscall.Kill(-p.PID(), signal)
	}
}

// Kill is kill -9, and waits for the end.
func (p *Process) Kill() {
	if p.Running() {
		p.Signal(syscall.SIGKILL)
		<-p.Exited()
	}
}

// Stop asks the process to end, and returns its exit code.
func (p *Process) Stop() int {
	p.Signal(syscall.SIGTERM)
	return p.Wait(time.Minute)
}

// Wait returns the process's exit code, and fails the test if it runs past limit.
func (p *Process) Wait(limit time.Duration) int {
	p.t.Helper()
	cmd, exited := p.current()
	select {
	case <-exited:
	case <-time.After(limit):
		p.t.Fatalf("testenv: %s is still running after %v:\n%s", p.Path, limit, p.Output())
	}
	return cmd.ProcessState.ExitCode()
}

// Output returns the end of what the process has printed, over all its runs.
func (p *Process) Output() string {
	out, _ := os.ReadFile(p.log)
	return string(out[max(0, len(out)-64<<10):])
}

// Build compiles a package of this repository and returns the program's path.
func Build(t TB, pkg string) string {
	t.Helper()
	program := filepath.Join(Dir(t), filepath.Base(pkg))
	cmd := exec.Command("go", "build", "-o", program, pkg)
	cmd.Dir = Root()
	run(t, cmd)
	return program
}

func run(t TB, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("testenv: %s: %v\n%s", cmd, err, out)
	}
	return string(out)
}
