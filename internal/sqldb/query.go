package sqldb

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
)

// largeValue is the size past which a value is a parameter in every dialect.
const largeValue = 16 << 10

// Query builds one statement over many rows. On PostgreSQL lists are array
// parameters, so that one prepared statement serves every batch size. Elsewhere
// they are hex and integer literals, which spares a round trip to prepare.
// Either way no byte of a user's is ever read as SQL.
type Query struct {
	dialect *Dialect
	text    []byte
	args    []any
	fixed   *Statement    // If it is not nil, it stands for text.
	plain   func() *Query // See [Statement.With].
}

// Query starts a statement with text.
func (d *Dialect) Query(text ...string) *Query {
	return (&Query{dialect: d, text: make([]byte, 0, 256)}).Add(text...)
}

// Add appends text, which must be a constant.
func (q *Query) Add(text ...string) *Query {
	for _, part := range text {
		q.text = append(q.text, part...)
	}
	return q
}

func (q *Query) param(value any) *Query {
	q.args = append(q.args, value)
	if q.dialect.arrays {
		return q.Add("$", strconv.Itoa(len(q.args)))
	}
	return q.Add("?")
}

// Bytes appends a binary value.
func (q *Query) Bytes(value []byte) *Query {
	if q.dialect.arrays || len(value) > largeValue {
		if value == nil {
			value = []byte{}
		}
		return q.param(value)
	}
	q.text = append(hex.AppendEncode(append(q.text, "x'"...), value), '\'')
	return q
}

// Int appends a number.
func (q *Query) Int(value int64) *Query {
	if q.dialect.arrays {
		return q.param(value)
	}
	q.text = strconv.AppendInt(q.text, value, 10)
	return q
}

// WhereID appends a condition that matches the rows with ids.
func (q *Query) WhereID(ids [][]byte) *Query {
	if q.dialect.arrays && len(ids) > 1 {
		return q.Add(" WHERE id = ANY(").array(Column{Bytes: ids}).Add(")")
	}
	q.Add(" WHERE id IN (")
	for i, id := range ids {
		q.comma(i).Bytes(id)
	}
	return q.Add(")")
}

// Select starts a statement that reads columns of the rows with ids.
func (d *Dialect) Select(columns, table string, ids [][]byte) *Query {
	if d.arrays && len(ids) > 1 {
		// One lookup for each ID. Given a list, PostgreSQL scans a young table
		// whole, and keeps that plan as the table grows.
		return d.Query("SELECT found.* FROM unnest(").array(Column{Bytes: ids}).
			Add(") wanted, LATERAL (SELECT ", columns, " FROM ", table, " WHERE id = wanted LIMIT 1) found")
	}
	return d.Query("SELECT ", columns, " FROM ", table).WhereID(ids)
}

// Column is one column's values for many rows: Bytes or Ints.
type Column struct {
	Bytes [][]byte
	Ints  []int64
	// FromNow makes Ints count from the database's clock.
	FromNow bool
}

// uniform reports whether all of c's values are the same.
func (c Column) uniform() bool {
	return !slices.ContainsFunc(c.Bytes, func(value []byte) bool { return !bytes.Equal(value, c.Bytes[0]) }) &&
		!slices.ContainsFunc(c.Ints, func(value int64) bool { return value != c.Ints[0] })
}

func (c Column) postgresType() string {
	if c.Bytes != nil {
		return "bytea"
	}
	return "bigint"
}

// Rows appends the rows of an INSERT. The first column holds Bytes.
func (q *Query) Rows(columns ...Column) *Query {
	if q.dialect.arrays && len(columns[0].Bytes) > 1 {
		q.Add(" SELECT ")
		for i, c := range columns {
			q.comma(i)
			if i > 0 && c.uniform() {
				q.Add("(SELECT ").Row(0, c).Add("::", c.postgresType(), ")") // The subquery is computed once.
			} else {
				q.offset(c).Add("unnest(").array(c).Add(")")
			}
		}
		return q
	}
	q.Add(" VALUES ")
	for row := range columns[0].Bytes {
		q.comma(row).Add("(").Row(row, columns...).Add(")")
	}
	return q
}

// Row appends one row's values, with commas between them.
func (q *Query) Row(row int, columns ...Column) *Query {
	for i, c := range columns {
		q.comma(i).offset(c)
		if c.Bytes != nil {
			q.Bytes(c.Bytes[row])
		} else {
			q.Int(c.Ints[row])
		}
	}
	return q
}

func (q *Query) comma(index int) *Query {
	if index > 0 {
		q.Add(",")
	}
	return q
}

func (q *Query) offset(c Column) *Query {
	if c.FromNow {
		q.Add(q.dialect.Now, " + ")
	}
	return q
}

func (q *Query) array(c Column) *Query { return q.param(c).Add("::", c.postgresType(), "[]") }

// stdArgs returns the arguments for database/sql. A column goes in PostgreSQL's
// text form, which needs no driver's types.
func (q *Query) stdArgs() []any {
	return q.argsWith(func(c Column) any {
		var text []byte
		for _, value := range c.Bytes {
			text = hex.AppendEncode(append(text, `,\\x`...), value)
		}
		for _, value := range c.Ints {
			text = strconv.AppendInt(append(text, ','), value, 10)
		}
		text[0] = '{'
		return string(append(text, '}'))
	})
}

// SQL returns the statement's text and its arguments, for pgx. A column goes as a slice.
func (q *Query) SQL() (string, []any) {
	if q.fixed != nil {
		return q.fixed.text, q.args
	}
	return string(q.text), q.argsWith(func(c Column) any {
		if c.Bytes == nil {
			return c.Ints
		}
		values := slices.Clone(c.Bytes)
		for i, value := range values {
			if value == nil {
				values[i] = []byte{} // pgx would send NULL.
			}
		}
		return values
	})
}

func (q *Query) argsWith(encode func(Column) any) []any {
	args := slices.Clone(q.args)
	for i, arg := range args {
		if column, ok := arg.(Column); ok {
			args[i] = encode(column)
		}
	}
	return args
}

// Exec runs the statement and returns its row count.
func (q *Query) Exec(ctx context.Context, conn Conn) (int, error) {
	result, err := q.exec(ctx, conn)
	if err != nil {
		return 0, err
	}
	n, err := result.RowsAffected()
	return int(n), err
}

func (q *Query) exec(ctx context.Context, conn Conn) (sql.Result, error) {
	if q.fixed != nil {
		return q.execFixed(ctx, conn)
	}
	return conn.ExecContext(ctx, string(q.text), q.stdArgs()...)
}

// Each runs the statement, and calls visit after scanning each row into dest.
func (q *Query) Each(ctx context.Context, conn Conn, visit func(), dest ...any) error {
	rows, err := conn.QueryContext(ctx, string(q.text), q.stdArgs()...)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := rows.Scan(dest...); err != nil {
			return fmt.Errorf("read a row: %w", err)
		}
		visit()
	}
	return rows.Err()
}

// IDs runs a statement that returns a column of IDs.
func (q *Query) IDs(ctx context.Context, conn Conn) (ids [][]byte, err error) {
	var id []byte
	err = q.Each(ctx, conn, func() { ids = append(ids, id) }, &id)
	return ids, err
}
