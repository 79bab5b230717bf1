package penstock

import (
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"penstock/penstockv1"
)

const longestPause = 10 * time.Minute

// Usage is what a call has really used. Whatever it leaves out keeps its estimate.
// Any goroutine may use it, since a handler can outlive its request, as under [http.TimeoutHandler].
type Usage struct {
	mu         sync.Mutex
	cost       *uint64
	amounts    map[string]uint64
	overloaded bool
	status     int
	pause      time.Duration
	// Whether any middleware that shares it has a reservation.
	isReserved bool
	// An inner middleware has been asked, and has not admitted the request.
	isHeldBack bool
	// A middleware that shares it has seen its handler run. A handler may send several requests through one.
	hasRun bool
	// Set once it has been sent for the last time.
	tooLate *warnings
}

const usageTooLate = "usage was given after its call was settled, so it is not charged"

func (u *Usage) change(change func()) {
	u.mu.Lock()
	defer u.mu.Unlock()
	change()
}

func (u *Usage) changeCost(change func()) {
	u.change(func() {
		if change(); u.tooLate != nil {
			u.tooLate.give(usageTooLate)
		}
	})
}

// SetCost gives the cost, for limits with no `cost` of their own.
func (u *Usage) SetCost(cost uint64) {
	u.changeCost(func() { u.cost = proto.Uint64(cost) })
}

// SetAmount gives one amount, for limits with a price list.
func (u *Usage) SetAmount(name string, amount uint64) {
	u.changeCost(func() {
		if u.amounts == nil {
			u.amounts = map[string]uint64{}
		}
		u.amounts[name] = amount
	})
}

// SetOverloaded says that the service turned the call away, or timed out. It counts against an adaptive limit.
func (u *Usage) SetOverloaded() {
	u.change(func() { u.overloaded = true })
}

// SetStatus gives the service's HTTP response code. The policy says which codes count as overload.
func (u *Usage) SetStatus(status int) {
	u.change(func() { u.status = status })
}

// SetPause says how long the call's `pausable` limits are to deny every caller, up to ten minutes.
func (u *Usage) SetPause(pause time.Duration) {
	u.change(func() { u.pause = pause })
}

// RecordResponse takes the status from the service's response, and the pause from the Retry-After of a 429 or a 503.
func (u *Usage) RecordResponse(status int, header http.Header) {
	u.change(func() { u.record(status, header) })
}

// recordOwnResponse is for the handler's response, which counts unless the handler has recorded another.
// An inner middleware's refusal says nothing of the service.
func (u *Usage) recordOwnResponse(status int, header http.Header, hasTimedOut bool) {
	u.change(func() {
		if u.isHeldBack {
			return
		}
		u.overloaded = u.overloaded || hasTimedOut
		if u.status == 0 {
			u.record(status, header)
		}
	})
}

func (u *Usage) record(status int, header http.Header) {
	u.status = status
	if status != http.StatusTooManyRequests && status != http.StatusServiceUnavailable {
		return
	}
	retryAfter := strings.TrimSpace(header.Get("Retry-After"))
	if seconds, err := strconv.ParseFloat(retryAfter, 64); err == nil && seconds > 0 {
		u.pause = time.Duration(min(seconds, longestPause.Seconds()) * float64(time.Second))
	} else if date, err := http.ParseTime(retryAfter); err == nil && time.Until(date) > 0 {
		u.pause = time.Until(date)
	}
}

// request returns a copy, since the settle may go on after its caller has changed the usage.
func (u *Usage) request() *penstockv1.SettleRequest {
	u.mu.Lock()
	defer u.mu.Unlock()
	request := &penstockv1.SettleRequest{Cost: u.cost, Overloaded: u.overloaded, Amounts: map[string]uint64{}}
	for name, amount := range u.amounts {
		request.Amounts[text(name)] = amount
	}
	if u.status > 0 && u.status < 1000 {
		request.Status = uint32(u.status)
	}
	if u.pause > 0 {
		request.Pause = durationpb.New(min(u.pause, longestPause))
	}
	return request
}
