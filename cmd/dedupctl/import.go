package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	// maxImportBody is the largest that RabbitMQ can be set to take.
	maxImportBody = 512 << 20
	// maxLine has room for such a body in base64.
	maxLine = maxImportBody / 2 * 3
)

type deadImport struct {
	deadQueue
	File    string `arg:"" optional:"" default:"-" help:"A file from dead export; - or none for standard input."`
	Replace bool   `help:"Afterwards delete the parked messages that the lines were exported from."`
	DryRun  bool   `help:"Only check the file."`
}

func (c *deadImport) Run(a *app) error {
	file, err := c.open(a)
	if err != nil {
		return err
	}
	defer file.Close()
	r, err := a.openDead(c.Queue)
	if err != nil {
		return err
	}
	defer r.close()

	// The whole file is checked first, so that a damaged one changes nothing.
	count, originals := 0, map[rabbit.Stamp]bool{}
	if err := readExport(r, file, func(_ int, p rabbit.Parked, _ *rabbit.Outgoing) error {
		count++
		if c.Replace && p.Stamp != (rabbit.Stamp{}) {
			originals[p.Stamp] = true
		}
		return nil
	}); err != nil {
		return fmt.Errorf("nothing was imported: %w", err)
	}
	result := struct {
		Imported int  `json:"imported"`
		Replaced int  `json:"replaced"`
		DryRun   bool `json:"dry_run"`
	}{Imported: count, DryRun: c.DryRun}
	if c.DryRun {
		return a.print(result, []string{"would import", fmt.Sprint(count)})
	}

	if !c.Replace {
		if err := parkAll(r, file); err != nil {
			return err
		}
		return a.print(result, []string{"imported", fmt.Sprint(count)})
	}
	result.Replaced, err = replace(r, file, originals)
	if err != nil {
		return err
	}
	return a.print(result, []string{"imported", fmt.Sprint(count)}, []string{"replaced", fmt.Sprint(result.Replaced)})
}

// open returns the input as a file that can be read twice.
func (c *deadImport) open(a *app) (*os.File, error) {
	source := a.in
	if c.File != "-" {
		file, err := os.Open(c.File)
		if err != nil {
			return nil, exit(exitUsage, "%v", err)
		}
		if isRegular(file) {
			return file, nil
		}
		defer file.Close()
		source = file
	} else if isTerminal(a.in) {
		return nil, exit(exitUsage, "give a file from dead export, or pipe one in")
	}
	return spool(a.ctx, source)
}

// spool copies source to a file that has no name, so that no payload is left behind.
func spool(ctx context.Context, source io.Reader) (*os.File, error) {
	file, err := os.CreateTemp("", "dedupctl-")
	if err != nil {
		return nil, err
	}
	_ = os.Remove(file.Name())
	copied := make(chan error, 1)
	go func() {
		_, err := io.Copy(file, source)
		copied <- err
	}()
	select {
	case err = <-copied:
	case <-ctx.Done():
		err = errInterrupted
	}
	if err != nil {
		file.Close()
		return nil, fmt.Errorf("nothing was imported: %w", err)
	}
	return file, nil
}

// readExport visits each message of an export file, with its copy for the dead queue.
func readExport(r *reader, file io.ReadSeeker, visit func(line int, p rabbit.Parked, out *rabbit.Outgoing) error) error {
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	lines := bufio.NewScanner(transform.NewReader(file, unicode.BOMOverride(transform.Nop)))
	lines.Buffer(nil, maxLine)
	lines.Split(scanAnyLines)
	number := 1
	for ; lines.Scan(); number++ {
		if r.app.ctx.Err() != nil {
			return errInterrupted
		}
		// Files that were joined have a byte order mark where each began.
		data := bytes.TrimSpace(bytes.TrimPrefix(lines.Bytes(), []byte("\ufeff")))
		if len(data) == 0 {
			continue
		}
		p, out, err := r.prepare(data)
		if err != nil {
			return exit(exitUsage, "line %d: %v", number, err)
		}
		if err := visit(number, p, out); err != nil {
			return err
		}
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return exit(exitUsage, "line %d: it has over %d MiB", number, maxLine>>20)
	}
	return lines.Err()
}

// scanAnyLines splits at LF, CRLF and CR.
func scanAnyLines(data []byte, atEOF bool) (advance int, line []byte, err error) {
	end := bytes.IndexAny(data, "\r\n")
	if end >= 0 && end+1 < len(data) && data[end] == '\r' && data[end+1] != '\n' {
		return end + 1, data[:end], nil
	}
	return bufio.ScanLines(data, atEOF)
}

// prepare decodes a line, and makes sure that its message can be parked and replayed.
func (r *reader) prepare(line []byte) (rabbit.Parked, *rabbit.Outgoing, error) {
	p, err := decodeLine(line)
	if err != nil {
		return p, nil, err
	}
	out := r.Park(p)
	if err := out.Validate(); err != nil {
		return p, nil, err
	}
	return p, out, out.Fit(r.conn.FrameSize())
}

// parkAll sends the messages of a file that has been checked to the dead queue.
func parkAll(r *reader, file io.ReadSeeker) error {
	var (
		batch           []*rabbit.Outgoing
		lines           []int
		size, confirmed int
	)
	flush := func() error {
		tally, err := r.sender.Send(batch...)
		confirmed += tally.Confirmed
		for i, out := range batch {
			if !out.Sent {
				return fmt.Errorf("line %d: %w", lines[i], err)
			}
		}
		batch, lines, size = nil, nil, 0
		return nil
	}
	err := readExport(r, file, func(line int, _ rabbit.Parked, out *rabbit.Outgoing) error {
		batch, lines = append(batch, out), append(lines, line)
		size += len(out.Body)
		if len(batch) < stepMessages && size < stepBytes {
			return nil
		}
		return flush()
	})
	if err == nil {
		err = flush()
	}
	if err != nil {
		return fmt.Errorf("imported %d, then stopped: %w", confirmed, err)
	}
	return nil
}

// replace imports a file, and only then deletes its originals. It returns how many it found.
func replace(r *reader, file io.ReadSeeker, originals map[rabbit.Stamp]bool) (replaced int, err error) {
	if err := r.lock(); err != nil {
		return 0, err
	}
	isOriginal := func(m *parked) bool { return originals[m.Stamp] }
	var places []place
	if err := r.visitEach(func(m *parked) error {
		if isOriginal(m) {
			places = append(places, m.place())
		}
		return nil
	}); err != nil {
		return 0, fmt.Errorf("nothing was imported: %w", err)
	}
	if err := parkAll(r, file); err != nil {
		return 0, err
	}
	err = newPlan(places, false).carryOut(r, isOriginal, stepMessages, func(messages []*parked) error {
		replaced += len(messages)
		return discard(r, messages)
	})
	if err != nil {
		return replaced, fmt.Errorf("imported all and deleted %d originals, then %w", replaced, err)
	}
	return replaced, nil
}
