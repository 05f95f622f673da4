package record

import "encoding/binary"

// AppendNumber appends n as a varint.
func AppendNumber(dst []byte, n int) []byte {
	return binary.AppendUvarint(dst, uint64(n))
}

// AppendField appends field behind its length.
func AppendField[T ~string | ~[]byte](dst []byte, field T) []byte {
	return append(AppendNumber(dst, len(field)), field...)
}

// Reader reads what AppendNumber and AppendField wrote. After an error it
// returns zero values.
type Reader struct {
	Rest []byte
	Err  error
}

// Number reads a number no greater than limit.
func (r *Reader) Number(limit int) int {
	n, size := binary.Uvarint(r.Rest)
	if size <= 0 || n > uint64(limit) {
		r.Rest, r.Err = nil, errTruncated
		return 0
	}
	r.Rest = r.Rest[size:]
	return int(n)
}

// Count reads the length of a list whose items take at least a byte each.
func (r *Reader) Count() int {
	n := r.Number(len(r.Rest))
	if n > len(r.Rest) {
		r.Rest, r.Err = nil, errTruncated
		return 0
	}
	return n
}

// Field reads a field, without copying it.
func (r *Reader) Field() []byte {
	n := r.Count()
	field := r.Rest[:n:n]
	r.Rest = r.Rest[n:]
	return field
}
