package main

import (
	"bufio"
	"fmt"
	"os"
)

type deadExport struct {
	deadQueue
	selection
}

func (c *deadExport) Run(a *app) error {
	if err := c.check(); err != nil {
		return err
	}
	r, err := a.openDead(c.Queue)
	if err != nil {
		return err
	}
	defer r.close()
	r.noBar = true

	wanted := c.matches
	if c.Limit != nil {
		// These are the messages that replay or delete would take with the same flags.
		places, err := c.survey(r, func(*parked) {})
		if err != nil {
			return err
		}
		oldest := newPlan(places, false)
		wanted = func(m *parked) bool { return c.matches(m) && oldest.claim(m.place()) }
	}
	out, count := bufio.NewWriter(a.out), 0
	err = r.visitEach(func(m *parked) error {
		if !wanted(m) {
			return nil
		}
		line, err := encodeLine(m.Parked)
		if err != nil {
			return err
		}
		count++
		_, err = out.WriteString(line)
		return err
	})
	if err == nil {
		err = out.Flush()
	}
	// A disk may report that it is full only now.
	if file, ok := a.out.(*os.File); ok && err == nil && isRegular(file) {
		err = file.Sync()
	}
	if err != nil {
		return fmt.Errorf("the export is incomplete: %w", err)
	}
	if count == 0 && (c.given() || len(c.IDs) > 0) {
		return errNoMatch
	}
	if isTerminal(a.log) {
		fmt.Fprintf(a.log, "exported %d; they are still parked\n", count)
	}
	return nil
}

func isRegular(file *os.File) bool {
	info, err := file.Stat()
	return err == nil && info.Mode().IsRegular()
}
