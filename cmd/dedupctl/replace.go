package main

import (
	"fmt"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// revision says which parked message a line came from, and what stamp its own gets.
type revision struct {
	line             int
	original, mended rabbit.Stamp
}

// replacement is what is left to do for import --replace. An earlier run with the
// same file may have done some of it.
type replacement struct {
	originals map[rabbit.Stamp]bool
	places    []place               // of the originals that are still parked
	imported  map[rabbit.Stamp]bool // the mended messages that are parked already
}

// planReplacement looks through the dead queue. It refuses a line whose original has
// gone, as that may have been handled or thrown away, or be parked in another form.
func planReplacement(r *reader, revisions []revision) (*replacement, error) {
	p := &replacement{originals: map[rabbit.Stamp]bool{}, imported: map[rabbit.Stamp]bool{}}
	mended, found := map[rabbit.Stamp]bool{}, map[rabbit.Stamp]bool{}
	for _, rev := range revisions {
		if rev.original == (rabbit.Stamp{}) {
			return nil, exit(exitUsage, `line %d: it has no "stamp", which --replace needs to find its original; nothing was imported`, rev.line)
		}
		p.originals[rev.original], mended[rev.mended] = true, true
	}
	if err := r.visitEach(func(m *parked) error {
		if p.isOriginal(m) {
			p.places = append(p.places, m.place())
			found[m.Stamp] = true
		} else if mended[m.Stamp] {
			p.imported[m.Stamp] = true
		}
		return nil
	}); err != nil {
		return nil, fmt.Errorf("nothing was imported: %w", err)
	}
	for _, rev := range revisions {
		if !found[rev.original] && !p.imported[rev.mended] {
			return nil, exit(exitNo, "line %d: its original is not in %s, so nothing was imported; "+
				"if it has been replaced before, export it again, and to park it anew, leave out --replace", rev.line, r.Dead())
		}
	}
	return p, nil
}

func (p *replacement) isOriginal(m *parked) bool { return p.originals[m.Stamp] }

// deleteOriginals must follow the import. It returns how many it deleted.
func (p *replacement) deleteOriginals(r *reader) (deleted int, err error) {
	err = newPlan(p.places, false).carryOut(r, p.isOriginal, stepMessages, func(messages []*parked) error {
		deleted += len(messages)
		return discard(r, messages)
	})
	if err != nil {
		return deleted, fmt.Errorf("imported all and deleted %d originals, then %w", deleted, err)
	}
	return deleted, nil
}
