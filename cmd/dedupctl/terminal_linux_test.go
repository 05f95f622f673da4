package main

import (
	"fmt"
	"io"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// onTerminal runs a dead command on a new terminal, types there, and returns what it showed.
func (r deadRig) onTerminal(code int, typed, command string, args ...string) string {
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	require.NoError(r.t, err)
	defer screen.Close()
	require.NoError(r.t, unix.IoctlSetPointerInt(int(screen.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(screen.Fd()), unix.TIOCGPTN)
	require.NoError(r.t, err)
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|syscall.O_NOCTTY, 0)
	require.NoError(r.t, err)

	cmd := r.command(command, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = terminal, terminal, terminal
	require.NoError(r.t, cmd.Start())
	require.NoError(r.t, terminal.Close())
	_, err = screen.WriteString(typed)
	require.NoError(r.t, err)
	shown, _ := io.ReadAll(screen) // A terminal ends with an error.
	_ = cmd.Wait()
	require.Equal(r.t, code, cmd.ProcessState.ExitCode(), "%s", shown)
	return string(shown)
}

func TestTerminalGetsAQuestionAndAProgressBar(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	r.park(0, 10)
	assert.Contains(t, r.onTerminal(exitNo, "\n", "delete", "--reason", "odd"), "Delete 5 from "+r.dead+" for good?")
	assert.Equal(t, 10, broker().Depth(t, r.dead))
	assert.Contains(t, r.onTerminal(0, "Y\n", "delete", "--reason", "odd"), "deleted  5")
	assert.Contains(t, r.onTerminal(0, "", "replay", "--all", "--rate", "10"), "% |")
	assert.Equal(t, []string{"0", "2", "4", "6", "8"}, r.drain(r.queue))
}
