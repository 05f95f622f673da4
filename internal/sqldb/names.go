package sqldb

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	defaultPrefix = "dedup_"
	// maxIdentifier is where PostgreSQL silently cuts a name short.
	maxIdentifier = 63
)

// A prefix has no capitals, as the databases disagree on whether they matter. It
// never needs quotes, and leaves room for the names of tables and indexes.
var validPrefix = regexp.MustCompile(`^[a-z_][a-z0-9_]{0,31}$`)

// Names says where our tables are. Its zero value gives the default names.
type Names struct {
	// Schema is a PostgreSQL schema or a MySQL database, spelled exactly.
	Schema string
	// Prefix starts each table's name, in place of "dedup_".
	Prefix string
}

// Validate returns why n cannot name tables in d, or nil.
func (n Names) Validate(d *Dialect) error {
	switch {
	case n.Prefix != "" && !validPrefix.MatchString(n.Prefix):
		return fmt.Errorf("the table prefix %.80q must be at most 32 lower-case letters, digits and underscores, and not start with a digit", n.Prefix)
	case n.Schema == "":
		return nil
	case d.quote == "":
		return errors.New("SQLite has no schemas; use a table prefix or another file")
	case len(n.Schema) > maxIdentifier:
		return fmt.Errorf("the schema's name is longer than %d bytes", maxIdentifier)
	case !utf8.ValidString(n.Schema), strings.TrimSpace(n.Schema) != n.Schema,
		strings.ContainsFunc(n.Schema, func(r rune) bool { return !unicode.IsPrint(r) }):
		return fmt.Errorf("the schema's name %q has an unprintable character, or a space at an end", n.Schema)
	}
	return nil
}

// Bare returns the name of the table called base, without its schema.
func (n Names) Bare(base string) string { return cmp.Or(n.Prefix, defaultPrefix) + base }

// qualified returns the name of the table called base, as it stands in a statement.
func (n Names) qualified(d *Dialect, base string) string {
	if n.Schema == "" {
		return n.Bare(base)
	}
	return d.quote + strings.ReplaceAll(n.Schema, d.quote, d.quote+d.quote) + d.quote + "." + n.Bare(base)
}

// pinned returns n with the schema in which conn finds the table called base.
// Statements that name it are safe from a handler's SET search_path or USE.
func (n Names) pinned(ctx context.Context, conn Conn, d *Dialect, base string) (Names, error) {
	if n.Schema != "" || d.schemaOf == "" {
		return n, nil
	}
	err := d.Query(strings.ReplaceAll(d.schemaOf, "{table}", n.Bare(base))).Each(ctx, conn, func() {}, &n.Schema)
	return n, err
}
