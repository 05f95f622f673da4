package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
)

type stats struct{}

type scopeStats struct {
	Store     string `json:"store"`
	Namespace string `json:"namespace"`
	Scope     string `json:"scope"`
	Keys      int64  `json:"keys"`
	Bytes     int64  `json:"bytes"`
}

func (stats) Run(a *app) error {
	server, err := a.openStore()
	if err != nil {
		return err
	}
	defer server.Close()

	var mu sync.Mutex
	byScope := map[scopeStats]scopeStats{}
	if err := server.scan(a.ctx, func(found scopeStats) {
		mu.Lock()
		defer mu.Unlock()
		name := scopeStats{Store: found.Store, Namespace: found.Namespace, Scope: found.Scope}
		total := cmp.Or(byScope[name], name)
		total.Keys += found.Keys
		total.Bytes += found.Bytes
		byScope[name] = total
	}); err != nil {
		return err
	}

	all := slices.AppendSeq([]scopeStats{}, maps.Values(byScope))
	slices.SortFunc(all, func(a, b scopeStats) int {
		return cmp.Or(cmp.Compare(a.Store, b.Store), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Scope, b.Scope))
	})
	rows := [][]string{{"STORE", "NAMESPACE", "SCOPE", "KEYS", "BYTES"}}
	for _, s := range all {
		rows = append(rows, []string{s.Store, s.Namespace, s.Scope, fmt.Sprint(s.Keys), fmt.Sprint(s.Bytes)})
	}
	return a.print(all, rows...)
}
