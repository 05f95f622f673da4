package dedup

import (
	"context"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/delayed"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// Carrier keeps something from an output's context, such as its trace, while the
// output is stored. Only a message's ID, metadata and payload are stored, and
// Watermill's delay, which needs no Carrier. Package dedupotel sets one.
type Carrier interface {
	// Save writes into the metadata of output, a copy that is about to be stored.
	// The context is that of the message that was handled.
	Save(ctx context.Context, output *message.Message)
	// Restore sets the context of output, which has been read back.
	Restore(output *message.Message)
}

type carrierKey struct{}

// ContextWithCarrier returns a context for a message whose outputs pass through
// carrier. Set it before the message reaches the Guard.
func ContextWithCarrier(ctx context.Context, carrier Carrier) context.Context {
	return context.WithValue(ctx, carrierKey{}, carrier)
}

// encodeOutputs returns the stored form of outputs, which it leaves as they are.
func (d *delivery) encodeOutputs(outputs []*message.Message) []byte {
	carrier, _ := d.ctx.Value(carrierKey{}).(Carrier)
	copies := make([]*message.Message, 0, len(outputs))
	for _, output := range outputs {
		if output == nil {
			continue
		}
		stored := output.CopyWithContext()
		delayed.Stamp(stored)
		if carrier != nil {
			usercode.Notify(d.guard.config.Logger, "the carrier", func() { carrier.Save(d.ctx, stored) })
		}
		copies = append(copies, stored)
	}
	return record.EncodeMessages(copies)
}

// restoreOutputs gives outputs that were read back a context.
func (d *delivery) restoreOutputs(outputs []*message.Message) {
	carrier, _ := d.ctx.Value(carrierKey{}).(Carrier)
	for _, output := range outputs {
		output.SetContext(&d.work)
		if carrier != nil {
			usercode.Notify(d.guard.config.Logger, "the carrier", func() { carrier.Restore(output) })
		}
	}
}
