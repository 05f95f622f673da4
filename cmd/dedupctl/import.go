package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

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
	DryRun  bool   `help:"Only check the file, and with --replace that its originals are there."`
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
	var revisions []revision
	if err := readExport(r, file, func(rev revision, _ *rabbit.Outgoing) error {
		revisions = append(revisions, rev)
		return nil
	}); err != nil {
		return fmt.Errorf("nothing was imported: %w", err)
	}
	todo := &replacement{}
	if c.Replace {
		todo, err = planReplacement(r, revisions)
		if err != nil {
			return err
		}
	}
	isImported := func(rev revision) bool { return todo.imported[rev.mended] }
	imported, replaced := len(slices.DeleteFunc(revisions, isImported)), len(todo.places)
	if c.DryRun {
		return c.report(a, imported, replaced)
	}

	if err := parkAll(r, file, isImported); err != nil {
		return err
	}
	if c.Replace {
		replaced, err = todo.deleteOriginals(r)
		if err != nil {
			return err
		}
	}
	return c.report(a, imported, replaced)
}

func (c *deadImport) report(a *app, imported, replaced int) error {
	rows := [][]string{{"imported", fmt.Sprint(imported)}, {"replaced", fmt.Sprint(replaced)}}
	if c.DryRun {
		rows[0][0], rows[1][0] = "would import", "would replace"
	}
	if !c.Replace {
		rows = rows[:1]
	}
	return a.print(struct {
		Imported int  `json:"imported"`
		Replaced int  `json:"replaced"`
		DryRun   bool `json:"dry_run"`
	}{imported, replaced, c.DryRun}, rows...)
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
func readExport(r *reader, file io.ReadSeeker, visit func(revision, *rabbit.Outgoing) error) error {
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
		rev, out, err := r.prepare(number, data)
		if err != nil {
			return exit(exitUsage, "line %d: %v", number, err)
		}
		if err := visit(rev, out); err != nil {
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
func (r *reader) prepare(number int, line []byte) (revision, *rabbit.Outgoing, error) {
	p, err := decodeLine(line)
	if err != nil {
		return revision{}, nil, err
	}
	// Encoding it again takes out whatever an editor has changed in its form alone.
	content, err := encodeLine(p)
	if err != nil {
		return revision{}, nil, err
	}
	rev := revision{line: number, original: p.Stamp, mended: p.Stamp.Revised(content)}
	p.Stamp = rev.mended
	out := r.Park(p)
	if err := out.Validate(); err != nil {
		return revision{}, nil, err
	}
	return rev, out, out.Fit(r.conn.FrameSize())
}

// parkAll sends the messages of a file that has been checked to the dead queue.
func parkAll(r *reader, file io.ReadSeeker, skip func(revision) bool) error {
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
	err := readExport(r, file, func(rev revision, out *rabbit.Outgoing) error {
		if skip(rev) {
			return nil
		}
		batch, lines = append(batch, out), append(lines, rev.line)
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
