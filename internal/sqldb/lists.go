package sqldb

// In appends a test of whether what precedes it is one of values, of which there
// must be at least one.
func (q *Query) In(values Column) *Query {
	if q.dialect.arrays {
		return q.Add(" = ANY(").array(values).Add(")")
	}
	q.Add(" IN (")
	for i, value := range values.Bytes {
		q.comma(i).Bytes(value)
	}
	for i, value := range values.Ints {
		q.comma(i).Int(value)
	}
	return q.Add(")")
}
