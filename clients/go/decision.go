package penstock

import (
	"context"
	"errors"
	"runtime"
	"sync/atomic"
	"time"

	"penstock/penstockv1"
)

var (
	// ErrRefused means that a call is malformed, too large or not permitted, or that no limit prices a settle's amounts.
	ErrRefused = errors.New("penstock: refused")
	// ErrUnsettled means that no attempt at a settle was confirmed. The estimate may stay, and the slots wait for `hold`.
	ErrUnsettled = errors.New("penstock: the settle was not confirmed")
)

// A Decision is Penstock's answer to a call, along with the call's reservation if it has one.
type Decision struct {
	Allowed bool
	// RetryAfter is how long a denied call must wait to pass. It is 0 if it never would, or Penstock is away.
	RetryAfter time.Duration
	// Away says that Penstock gave no answer, so this is the one chosen by [WhenAway].
	Away bool
	// Degraded says that Penstock answered without its store.
	Degraded bool
	// Limits has every limit that applied, shadows aside.
	Limits []LimitStatus
	// Attempts is how many times the check was tried.
	Attempts int
	// Usage is for you to fill in as the work goes on. [Decision.Close] and [Decision.Settle] send it.
	Usage Usage

	answer       *penstockv1.CheckResponse
	check        *check
	stopRenewing context.CancelFunc
	isClosed     atomic.Bool
	state        atomic.Pointer[SettleState]
}

// A LimitStatus is one limit, as the call left it.
type LimitStatus struct {
	Name string
	// Allowed says whether this limit alone would allow the call.
	Allowed bool
	// Remaining includes Credit. A settle can take Used past Limit.
	Limit, Remaining, Used, Credit uint64
	// ResetAfter is the time until the budget is full again.
	ResetAfter time.Duration
	// Shortage is "share" or "pool" if a fair limit denies, "paused", "no_price" or empty.
	Shortage string
}

// SettleState is what became of a settle.
type SettleState string

const (
	// Settled means that the attempt which was answered closed the reservation.
	Settled SettleState = "settled"
	// AlreadySettled means that an earlier settle did. That may be an attempt of this one, whose reply was lost.
	AlreadySettled SettleState = "already_settled"
	// Unknown means that Penstock has no such reservation, or has closed and forgotten it.
	Unknown SettleState = "unknown"
	// NoReservation means that the call opened none.
	NoReservation SettleState = "no_reservation"
)

func decisionOf(answer *penstockv1.CheckResponse, k *check) *Decision {
	decision := &Decision{
		Allowed: answer.Allowed, Degraded: answer.Degraded, Attempts: k.progress().attempts,
		Limits: make([]LimitStatus, len(answer.Limits)), answer: answer, check: k, stopRenewing: func() {},
	}
	if !answer.Allowed {
		decision.RetryAfter = answer.RetryAfter.AsDuration()
	}
	for at, limit := range answer.Limits {
		decision.Limits[at] = LimitStatus{
			Name: limit.Name, Allowed: limit.Allowed, Limit: limit.Limit, Remaining: limit.Remaining, Used: limit.Used,
			Credit: limit.Credit, ResetAfter: limit.ResetAfter.AsDuration(), Shortage: limit.Shortage,
		}
	}
	return decision
}

// ReservationID is empty if the call has no reservation. Whoever knows it can settle, so keep it out of logs.
func (d *Decision) ReservationID() string {
	return d.check.progress().reservation
}

// Close settles the reservation with Usage, in the background. It does nothing if the call was denied or
// has been settled, so it can always be deferred.
func (d *Decision) Close() {
	if d == nil || !d.Allowed || d.isClosed.Swap(true) || d.state.Load() != nil {
		return
	}
	d.stopRenewing()
	k, request := d.check, d.Usage.request()
	if k.progress().mayBeOpen() {
		k.client.settles.start(func(hasRoom bool) { k.close(request, hasRoom) })
	} else {
		k.client.warnIfUncharged(request)
	}
}

// Settle settles the reservation with Usage, and waits for the answer. The settle goes on even if the
// context ends. After an error the reservation is still held, so you can correct Usage and settle again.
func (d *Decision) Settle(ctx context.Context) (SettleState, error) {
	if state := d.state.Load(); state != nil {
		return *state, nil
	} else if !d.Allowed {
		return NoReservation, nil
	}
	request, result := d.Usage.request(), make(chan error, 1)
	d.check.client.settles.start(func(hasRoom bool) {
		state, err := d.check.settle(request, hasRoom)
		if err == nil {
			d.state.Store(&state)
			d.stopRenewing()
		}
		result <- err
	})
	select {
	case err := <-result:
		if err != nil {
			return "", err
		}
		return *d.state.Load(), nil
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

// renew keeps the reservation open until it is settled. If its Decision is lost unclosed, the renewals stop
// when that is collected, and `hold` then frees the slots.
func (d *Decision) renew() {
	ctx, stop := context.WithCancel(d.check.client.open)
	d.stopRenewing = stop
	runtime.AddCleanup(d, func(stop context.CancelFunc) { stop() }, stop)
	go d.check.keepOpen(ctx)
}
