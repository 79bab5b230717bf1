package penstock

import (
	"net/http"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"penstock/penstockv1"
)

const longestPause = 10 * time.Minute

// Usage is what a call has really used. Whatever it leaves out keeps its estimate.
// It is not safe for use by several goroutines at once.
type Usage struct {
	// Overloaded says that the service turned the call away, or timed out. It counts against an adaptive limit.
	Overloaded bool
	// Status is the service's HTTP response code. The policy says which codes count as overload.
	Status int
	// Pause is how long the call's `pausable` limits are to deny every caller, up to ten minutes.
	Pause time.Duration

	cost    *uint64
	amounts map[string]uint64
}

// SetCost gives the cost, for limits with no `cost` of their own.
func (u *Usage) SetCost(cost uint64) {
	u.cost = proto.Uint64(cost)
}

// SetAmount gives one amount, for limits with a price list.
func (u *Usage) SetAmount(name string, amount uint64) {
	if u.amounts == nil {
		u.amounts = map[string]uint64{}
	}
	u.amounts[name] = amount
}

// RecordResponse takes Status from the service's response, and Pause from the Retry-After of a 429 or a 503.
func (u *Usage) RecordResponse(status int, header http.Header) {
	u.Status = status
	if status != http.StatusTooManyRequests && status != http.StatusServiceUnavailable {
		return
	}
	retryAfter := strings.TrimSpace(header.Get("Retry-After"))
	if seconds, err := strconv.ParseFloat(retryAfter, 64); err == nil && seconds > 0 {
		u.Pause = time.Duration(min(seconds, longestPause.Seconds()) * float64(time.Second))
	} else if date, err := http.ParseTime(retryAfter); err == nil && time.Until(date) > 0 {
		u.Pause = time.Until(date)
	}
}

// request returns a copy, since the settle may go on after its caller has changed the usage.
func (u *Usage) request() *penstockv1.SettleRequest {
	request := &penstockv1.SettleRequest{Cost: u.cost, Overloaded: u.Overloaded, Amounts: map[string]uint64{}}
	for name, amount := range u.amounts {
		request.Amounts[text(name)] = amount
	}
	if u.Status > 0 && u.Status < 1000 {
		request.Status = uint32(u.Status)
	}
	if u.Pause > 0 {
		request.Pause = durationpb.New(min(u.Pause, longestPause))
	}
	return request
}
