package penstock

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"penstock/penstockv1"
)

// A Call is some descriptors of one domain, which are decided together.
// Its methods return a changed copy, so a Call can be shared between goroutines.
type Call struct {
	domain      string
	descriptors []*penstockv1.Descriptor
	amounts     map[string]uint64
	requestID   string
	err         error
}

// NewCall makes a call with one descriptor, whose keys and values alternate
// in the order in which the policy nests them:
//
//	penstock.NewCall("api", "route", "/login", "account", name)
func NewCall(domain string, keysAndValues ...string) *Call {
	return (&Call{domain: text(domain)}).And(keysAndValues...)
}

// And adds another descriptor.
func (c Call) And(keysAndValues ...string) *Call {
	if len(keysAndValues) == 0 || len(keysAndValues)%2 != 0 {
		c.err = fmt.Errorf("%w: a descriptor needs a value for each of its keys", ErrRefused)
		return &c
	}
	descriptor := &penstockv1.Descriptor{}
	for pair := range slices.Chunk(keysAndValues, 2) {
		descriptor.Entries = append(descriptor.Entries, &penstockv1.Entry{Key: text(pair[0]), Value: text(pair[1])})
	}
	c.descriptors = append(slices.Clip(c.descriptors), descriptor)
	return &c
}

// Costing sets the cost of the last descriptor, which is otherwise 1.
// A cost of 0 only reads. Under `hold`, the cost is an estimate.
func (c Call) Costing(cost uint64) *Call {
	if last := len(c.descriptors) - 1; last >= 0 {
		c.descriptors = slices.Clone(c.descriptors)
		c.descriptors[last] = &penstockv1.Descriptor{Entries: c.descriptors[last].Entries, Cost: proto.Uint64(cost)}
	}
	return &c
}

// Amount adds an amount, for limits with a price list.
func (c Call) Amount(name string, amount uint64) *Call {
	amounts := map[string]uint64{}
	maps.Copy(amounts, c.amounts)
	amounts[text(name)] = amount
	c.amounts = amounts
	return &c
}

// RequestID makes every check of this call a repeat of the first, which is charged once.
// The id must be hard to guess, and no end user may choose it.
func (c Call) RequestID(id string) *Call {
	if id == "" || id != text(id) {
		c.err = fmt.Errorf("%w: a request id must be UTF-8 text, and not empty", ErrRefused)
	}
	c.requestID = id
	return &c
}

func (c *Call) request() *penstockv1.CheckRequest {
	// The client does a leaky bucket's waiting, so that an attempt's deadline can be short.
	return &penstockv1.CheckRequest{
		Domain: c.domain, Descriptors: c.descriptors, Amounts: c.amounts, RequestId: c.requestID, NoWait: true,
	}
}

// text replaces bytes that are not UTF-8. A message with any would fail as if Penstock were away,
// so an end user could switch the limits off with one.
func text(given string) string {
	return strings.ToValidUTF8(given, "\uFFFD")
}
