package testdb

import (
	"database/sql"
	"testing"
)

// Each runs test, in parallel, on a new database of each variant.
func Each(t *testing.T, test func(*testing.T, Database, *sql.DB), sets ...map[string]Variant) {
	t.Parallel()
	for _, variants := range sets {
		for name, variant := range variants {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				d, db := variant.Create(t)
				test(t, d, db)
			})
		}
	}
}

// Servers is [Plain] without SQLite, which has no network to fail.
var Servers = map[string]Variant{"PostgreSQL": Plain["PostgreSQL"], "MariaDB": Plain["MariaDB"], "MySQL": Plain["MySQL"]}
