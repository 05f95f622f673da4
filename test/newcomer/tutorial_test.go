package newcomer

import (
	"bufio"
	"fmt"
	"go/format"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

var tutorialPath = filepath.Join(testenv.Root(), "docs", "tutorial.md")

// step is one thing that the tutorial's reader does: save a file, or type commands.
type step struct {
	file   string // the file to save text in, or empty if text is commands
	text   string
	output []string // the lines that the page shows for the commands
}

// stepsOf reads a page's code blocks. A Go block is saved under the last file name
// before it, and a text block is the output of the commands before it.
func stepsOf(t *testing.T, page string) (steps []step) {
	for _, match := range regexp.MustCompile("(?s)(.*?)```(\\w*)\n(.*?)```").FindAllStringSubmatch(page, -1) {
		prose, language, text := match[1], match[2], match[3]
		switch language {
		case "sh":
			steps = append(steps, step{text: text})
		case "text":
			require.NotEmpty(t, steps, "output comes before any command")
			steps[len(steps)-1].output = strings.Split(strings.TrimSpace(text), "\n")
		case "go":
			name := regexp.MustCompile("(?s).*`(\\w+\\.go)`").FindStringSubmatch(prose)
			require.NotNil(t, name, "the page does not say where to save:\n%s", text)
			steps = append(steps, step{file: name[1], text: text})
		default:
			t.Fatalf("the reader would not know what to do with:\n%s", text)
		}
	}
	return steps
}

// terminal is one shell that lives through the whole tutorial, as the reader's does.
type terminal struct {
	t      *testing.T
	input  io.WriteCloser
	output chan string // closed when the shell and its background jobs have ended
}

func openTerminal(t *testing.T, user shell) *terminal {
	var stderr testenv.Log
	cmd := exec.Command("bash", "-e")
	cmd.Dir, cmd.Env, cmd.Stderr = user.dir, append(os.Environ(), user.env...), &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	input, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())

	term := &terminal{t: t, input: input, output: make(chan string)}
	go func() {
		defer close(term.output)
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			term.output <- lines.Text()
		}
	}()
	t.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		for line := range term.output {
			t.Errorf("the page does not show the line %q", line)
		}
		_ = cmd.Wait()
		t.Logf("standard error:\n%s", &stderr)
	})
	// A failed command ends the shell, which must not leave a consumer behind.
	term.run(`trap 'kill -9 $(jobs -p)' EXIT`, 0)
	return term
}

// run types commands, and returns what is printed until they have ended and there
// are at least so many lines. A background job may print its lines after they end.
func (term *terminal) run(commands string, lines int) (printed []string) {
	const prompt = "-- next command --"
	_, err := fmt.Fprintf(term.input, "%s\necho '%s'\n", commands, prompt)
	require.NoError(term.t, err)
	limit := time.After(5 * time.Minute) // The first build may start from an empty cache.
	for ended := false; !ended || len(printed) < lines; {
		select {
		case line, open := <-term.output:
			require.True(term.t, open, "a command failed:\n%s", commands)
			if line == prompt {
				ended = true
			} else {
				printed = append(printed, line)
			}
		case <-limit:
			term.t.Fatalf("still waiting, with the output %q, for:\n%s", printed, commands)
		}
	}
	return printed
}

func (term *terminal) save(name, text string) {
	formatted, err := format.Source([]byte(text))
	require.NoError(term.t, err)
	assert.Equal(term.t, string(formatted), text, "%s is not as gofmt writes it", name)
	write(term.t, filepath.Join(term.run("pwd", 1)[0], name), text)
}

// The test is the reader who has the servers already: as the page tells that reader,
// it skips Docker and puts its own addresses in the exports.
func TestTutorial(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile(tutorialPath)
	require.NoError(t, err)
	text := string(page)
	for name, address := range map[string]string{
		"AMQP_URL":     testenv.StartRabbitMQ(t).URL(),
		"DATABASE_URL": testdb.StartPostgres(t).Create(t).DSN(),
	} {
		export := regexp.MustCompile("(?m)^export " + name + "=.*$")
		require.Regexp(t, export, text)
		text = export.ReplaceAllLiteralString(text, fmt.Sprintf("export %s='%s'", name, address))
	}

	term := openTerminal(t, outsider(t, release(t), fromGit))
	var transcript strings.Builder
	for _, step := range stepsOf(t, text) {
		switch {
		case step.file != "":
			term.save(step.file, step.text)
		case !strings.HasPrefix(step.text, "docker "):
			printed := term.run(step.text, len(step.output))
			// Goroutines print the lines, so their order can vary.
			require.ElementsMatch(t, step.output, printed, "after:\n%s", step.text)
			fmt.Fprintln(&transcript, step.text, printed)
		}
	}
	assert.Regexp(t, `(?s)kill -9.*charges for order-2: 2.*kill -9.*charges for order-3: 1`, transcript.String(),
		"a kill doubles the effect without the inbox, and not with it")
}
