package main

import (
	"maps"
	"math/rand/v2"
	"slices"
)

// plan is the messages that a command has yet to remove. It is fixed beforehand, so
// a message that is parked later, or parked again after its replay, is left alone.
type plan struct {
	// left counts the messages at each place. An interrupted command can leave two.
	left map[place]int
	// order is the places in the order in which they must go, or nil for any order.
	order []place
}

// newPlan takes places that are sorted.
func newPlan(places []place, ordered bool) *plan {
	p := &plan{left: make(map[place]int, len(places))}
	for _, at := range places {
		p.left[at]++
	}
	if ordered {
		p.order = places
	}
	return p
}

// claim reports whether it is the turn of the message at a place, and if so strikes it off.
func (p *plan) claim(at place) bool {
	if p.left[at] == 0 || len(p.order) > 0 && p.order[0] != at {
		return false
	}
	p.left[at]--
	if p.left[at] == 0 {
		delete(p.left, at)
	}
	if len(p.order) > 0 {
		p.order = p.order[1:]
	}
	return true
}

// carryOut goes round until each planned message has been given to remove, or has
// proved to be gone. That takes one lap, unless the plan has an order and the queue
// another. At least every other lap shortens the plan.
//
// Each step puts its messages back in order. The steps of later laps vary in size, so
// that their edges fall elsewhere, and the whole queue soon comes into order.
func (p *plan) carryOut(r *reader, matches func(*parked) bool, maxStep int, remove func([]*parked) error) error {
	if err := r.lock(); err != nil {
		return err
	}
	for idleLaps, step := 0, maxStep; len(p.left) > 0; step = maxStep - rand.IntN(1+maxStep/2) {
		claimed, passed := 0, map[place]bool{}
		choose := func(messages []*parked) error {
			var chosen []*parked
			for _, m := range inOrder(messages) {
				switch {
				case p.left[m.place()] == 0 || !matches(m):
				case p.claim(m.place()):
					chosen = append(chosen, m)
				default:
					passed[m.place()] = true
				}
			}
			claimed += len(chosen)
			return remove(chosen)
		}
		if err := (&lap{reader: r, inStep: choose, maxStep: step}).run(); err != nil {
			return err
		}
		idleLaps++
		if claimed > 0 {
			idleLaps = 0
		}
		// One lap can miss a message that somebody moves at that moment.
		if idleLaps > 1 {
			maps.DeleteFunc(p.left, func(at place, _ int) bool { return !passed[at] })
			p.order = slices.DeleteFunc(p.order, func(at place) bool { return !passed[at] })
		}
	}
	return nil
}
