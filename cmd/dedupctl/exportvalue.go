package main

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/tidwall/gjson"
)

const (
	// binaryName starts a header's name that is written in base64.
	binaryName = "base64:"
	// maxNesting keeps a file from making a message too deep for amqp091 to read.
	maxNesting = 32
)

var toBase64, fromBase64 = base64.StdEncoding.EncodeToString, base64.StdEncoding.DecodeString

// text is an AMQP string, which may hold any bytes. It is a JSON string if it is
// UTF-8, and otherwise {"base64":"…"}.
type text string

func (t text) MarshalJSON() ([]byte, error) { return marshalReadably(encodeValue(string(t))) }

func (t *text) UnmarshalJSON(data []byte) error {
	value, err := decodeValue(gjson.ParseBytes(data), 0)
	decoded, isText := value.(string)
	if err != nil || !isText && value != nil {
		// The decoder adds the field's name to an error of this type.
		return &json.UnmarshalTypeError{Type: reflect.TypeFor[text]()}
	}
	*t = text(decoded)
	return nil
}

// expected says what a field of an export line must hold.
func expected(t reflect.Type) string {
	switch t {
	case reflect.TypeFor[text]():
		return `a JSON string, or {"base64":"…"}`
	case reflect.TypeFor[string]():
		return "a JSON string"
	}
	return "a whole number that fits " + t.String()
}

// headerTable keeps the type of each header.
type headerTable amqp.Table

func (h headerTable) MarshalJSON() ([]byte, error) {
	return marshalReadably(encodeTable(amqp.Table(h)))
}

func (h *headerTable) UnmarshalJSON(data []byte) error {
	parsed := gjson.ParseBytes(data)
	if parsed.Type == gjson.Null {
		return nil
	}
	table, err := decodeTable(parsed, 0)
	if err != nil {
		return fmt.Errorf("headers: %w", err)
	}
	*h = headerTable(table)
	return nil
}

func encodeTable(table amqp.Table) map[string]any {
	fields := make(map[string]any, len(table))
	for name, value := range table {
		if !utf8.ValidString(name) || strings.HasPrefix(name, binaryName) {
			name = binaryName + toBase64([]byte(name))
		}
		fields[name] = encodeValue(value)
	}
	return fields
}

// encodeValue writes what JSON has no exact form for as {"type":"value"}. Numbers
// are strings there, as many tools would round a large one.
func encodeValue(value any) any {
	typed := func(kind string, content any) any { return map[string]any{kind: content} }
	switch value := value.(type) {
	case nil, bool:
		return value
	case string:
		if utf8.ValidString(value) {
			return value
		}
		return typed("base64", toBase64([]byte(value)))
	case []any:
		items := make([]any, len(value))
		for i, item := range value {
			items[i] = encodeValue(item)
		}
		return items
	case amqp.Table:
		return typed("table", encodeTable(value))
	case []byte:
		return typed("bytes", toBase64(value))
	case time.Time:
		return typed("timestamp", fmt.Sprint(value.Unix()))
	case amqp.Decimal:
		return typed("decimal", fmt.Sprintf("%de-%d", value.Value, value.Scale))
	}
	return typed(fmt.Sprintf("%T", value), fmt.Sprint(value))
}

func decodeTable(object gjson.Result, depth int) (table amqp.Table, err error) {
	if !object.IsObject() {
		return nil, errors.New("a table must be a JSON object")
	}
	if err := checkNames(object, func(name string) string { return name }); err != nil {
		return nil, err
	}
	table = amqp.Table{}
	for key, value := range object.ForEach {
		name := key.Str
		if encoded, isBinary := strings.CutPrefix(name, binaryName); isBinary {
			decoded, err := fromBase64(encoded)
			if err != nil {
				return nil, fmt.Errorf("the name %.255q is not base64", name)
			}
			name = string(decoded)
		}
		table[name], err = decodeValue(value, depth)
		if err != nil {
			return nil, fmt.Errorf("%.255q: %w", name, err)
		}
	}
	return table, nil
}

var errUntyped = errors.New(`a number or an object needs its type, as in {"int32":"7"} or {"table":{…}}`)

func decodeValue(value gjson.Result, depth int) (any, error) {
	switch {
	case depth >= maxNesting && (value.IsArray() || value.Get("table").Exists()):
		return nil, fmt.Errorf("it is nested over %d deep", maxNesting)
	case value.IsArray():
		items := []any{}
		for _, element := range value.Array() {
			item, err := decodeValue(element, depth+1)
			if err != nil {
				return nil, err
			}
			items = append(items, item)
		}
		return items, nil
	case value.IsObject():
		var kinds, contents []gjson.Result
		for kind, content := range value.ForEach {
			kinds, contents = append(kinds, kind), append(contents, content)
		}
		if len(kinds) != 1 {
			return nil, errUntyped
		}
		return decodeTyped(kinds[0].Str, contents[0], depth)
	case value.Type == gjson.Number:
		return nil, errUntyped
	}
	return value.Value(), nil
}

func decodeTyped(kind string, content gjson.Result, depth int) (any, error) {
	if kind == "table" {
		return decodeTable(content, depth+1)
	}
	parse, known := scalarParsers[kind]
	if !known {
		return nil, errUntyped
	}
	written := content.Raw
	if content.Type == gjson.String {
		written = content.Str
	}
	value, err := parse(written)
	if err != nil || content.Type != gjson.String && content.Type != gjson.Number {
		return nil, fmt.Errorf("its value is not a valid %s", kind)
	}
	return value, nil
}

var scalarParsers = map[string]func(string) (any, error){
	"int8": parseInteger[int8], "int16": parseInteger[int16], "int32": parseInteger[int32], "int64": parseInteger[int64],
	"uint8": parseInteger[uint8], "uint16": parseInteger[uint16], "uint32": parseInteger[uint32],
	"float64": func(s string) (any, error) { return strconv.ParseFloat(s, 64) },
	"float32": func(s string) (any, error) {
		f, err := strconv.ParseFloat(s, 32)
		return float32(f), err
	},
	"bytes": func(s string) (any, error) { return fromBase64(s) },
	"base64": func(s string) (any, error) {
		decoded, err := fromBase64(s)
		return string(decoded), err
	},
	"timestamp": func(s string) (any, error) {
		seconds, err := strconv.ParseInt(s, 10, 64)
		return time.Unix(seconds, 0), err
	},
	"decimal": func(s string) (any, error) {
		digits, exponent, _ := strings.Cut(s, "e-")
		value, valueErr := strconv.ParseInt(digits, 10, 32)
		scale, scaleErr := strconv.ParseUint(exponent, 10, 8)
		return amqp.Decimal{Value: int32(value), Scale: uint8(scale)}, errors.Join(valueErr, scaleErr)
	},
}

func parseInteger[T int8 | int16 | int32 | int64 | uint8 | uint16 | uint32](s string) (any, error) {
	n, err := strconv.ParseInt(s, 10, 64)
	if int64(T(n)) != n {
		err = strconv.ErrRange
	}
	return T(n), err
}
