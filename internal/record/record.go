// Package record encodes the data that is stored with a key. The format is
// described in docs/formats.md, and must stay readable.
package record

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/klauspost/compress/s2"
)

// MaxPayload is the most bytes a payload may have before compression.
const MaxPayload = 8 << 20

const (
	version       = 1
	kindMask      = 0b0011
	hasSum        = 0b0100
	compressed    = 0b1000
	compressAbove = 1 << 10
)

// Kind says what a payload is.
type Kind uint8

// The kinds of payload.
const (
	None    Kind = iota // there is none
	Result              // a function's result
	Outputs             // messages still to be published
	Dropped             // a result that was too large to keep
)

// Sum is the hash of the content that a key stands for. Zero means none.
type Sum [16]byte

// SumOf hashes content, unless it is nil.
func SumOf(content []byte) Sum {
	if content == nil {
		return Sum{}
	}
	sum := sha256.Sum256(content)
	return Sum(sum[:])
}

// Differs reports whether both sums are set, to different values.
func (s Sum) Differs(other Sum) bool {
	return s != other && s != Sum{} && other != Sum{}
}

// Body is a record's data, decoded.
type Body struct {
	Sum     Sum
	Kind    Kind
	Payload []byte
}

// ForResult returns the kind and payload under which result is stored.
func ForResult(result []byte) (Kind, []byte) {
	switch {
	case len(result) == 0:
		return None, nil
	case len(result) > MaxPayload:
		return Dropped, nil
	}
	return Result, result
}

// Result returns the payload if it is a result, and nil otherwise.
func (b Body) Result() []byte {
	if b.Kind != Result {
		return nil
	}
	return b.Payload
}

// Encode returns b's stored form, which shares no memory with b. The zero Body
// takes no bytes.
func (b Body) Encode() []byte {
	flags, payload := byte(b.Kind), b.Payload
	var sum []byte
	if b.Sum != (Sum{}) {
		flags, sum = flags|hasSum, b.Sum[:]
	}
	if flags == 0 {
		return nil
	}
	if len(payload) > compressAbove {
		if packed := s2.Encode(nil, payload); len(packed) < len(payload) {
			flags, payload = flags|compressed, packed
		}
	}
	data := make([]byte, 0, 2+len(sum)+len(payload))
	return append(append(append(data, version, flags), sum...), payload...)
}

var errTruncated = errors.New("it is cut short")

// Decode reverses [Body.Encode]. The Body shares no memory with data.
func Decode(data []byte) (Body, error) {
	if len(data) == 0 {
		return Body{}, nil
	}
	if len(data) < 2 || data[0] != version || data[1]&^(kindMask|hasSum|compressed) != 0 {
		return Body{}, errors.New("its format is unknown to this release")
	}
	body, flags, rest := Body{Kind: KindOf(data)}, data[1], data[2:]
	if flags&hasSum != 0 {
		if len(rest) < len(body.Sum) {
			return Body{}, errTruncated
		}
		rest = rest[copy(body.Sum[:], rest):]
	}
	size, err := len(rest), error(nil)
	if flags&compressed != 0 {
		size, err = s2.DecodedLen(rest)
	}
	switch {
	case err != nil:
	case size > MaxPayload:
		err = fmt.Errorf("it holds %d bytes, and the limit is %d", size, MaxPayload)
	case flags&compressed != 0:
		body.Payload, err = s2.Decode(nil, rest)
	case size > 0:
		body.Payload = bytes.Clone(rest)
	}
	return body, err
}

// KindOf returns the kind of an encoded Body without decoding it.
func KindOf(data []byte) Kind {
	if len(data) < 2 {
		return None
	}
	return Kind(data[1] & kindMask)
}
