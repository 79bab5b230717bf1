package penstock

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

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
	Usage *Usage

	answer       *penstockv1.CheckResponse
	check        *check
	stopRenewing context.CancelFunc
	isClosed     atomic.Bool
	// An outer middleware made Usage, and sends it after this one.
	sharesUsage bool

	// Held during a settle, so that a later one sees its result.
	settling    sync.Mutex
	state       SettleState
	settledWith *penstockv1.SettleRequest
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
		Limits: make([]LimitStatus, len(answer.Limits)), Usage: &Usage{}, answer: answer, check: k, stopRenewing: func() {},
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

// String leaves out the reservation's id.
func (d *Decision) String() string {
	return fmt.Sprintf("{Allowed:%t RetryAfter:%v Away:%t Degraded:%t Limits:%+v Attempts:%d}",
		d.Allowed, d.RetryAfter, d.Away, d.Degraded, d.Limits, d.Attempts)
}

// Close settles the reservation with Usage, in the background. It does nothing if the call was denied or
// has been settled, so it can always be deferred.
func (d *Decision) Close() {
	if d == nil || !d.Allowed || d.isClosed.Swap(true) {
		return
	}
	d.stopRenewing()
	k, isReserved := d.check, false
	d.Usage.change(func() {
		if isReserved = d.Usage.isReserved; !d.sharesUsage {
			d.Usage.tooLate = &k.client.warnings
		}
	})
	if request := d.Usage.request(); k.progress().mayBeOpen() {
		k.client.settles.start(func(hasRoom bool) { _, _ = d.settleOnce(k.close, request, hasRoom) })
	} else if !isReserved {
		k.client.warnIfUncharged(request)
	}
}

// Settle settles the reservation with Usage, and waits for the answer. After [ErrRefused] or [ErrUnsettled]
// the reservation is still held, so you can correct Usage and settle again. If the context ends, the settle
// goes on with Usage as it was, and a later one with other figures gives [AlreadySettled].
func (d *Decision) Settle(ctx context.Context) (SettleState, error) {
	if !d.Allowed {
		return NoReservation, nil
	}
	var state SettleState
	request, result := d.Usage.request(), make(chan error, 1)
	d.check.client.settles.start(func(hasRoom bool) {
		var err error
		state, err = d.settleOnce(d.check.settle, request, hasRoom)
		result <- err
	})
	select {
	case err := <-result:
		return state, err
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

func (d *Decision) settleOnce(
	settle func(*penstockv1.SettleRequest, bool) (SettleState, error), request *penstockv1.SettleRequest, hasRoom bool,
) (SettleState, error) {
	d.settling.Lock()
	defer d.settling.Unlock()
	figures := &penstockv1.SettleRequest{Cost: request.Cost, Amounts: request.Amounts}
	if d.state == "" {
		state, err := settle(request, hasRoom)
		if err != nil {
			return "", err
		}
		d.state, d.settledWith = state, figures
		d.stopRenewing()
	}
	if d.state != NoReservation && !proto.Equal(figures, d.settledWith) {
		d.check.client.warnings.give(usageTooLate)
		return AlreadySettled, nil
	}
	return d.state, nil
}

// renew keeps the reservation open until it is settled. If its Decision is lost unclosed, the renewals stop
// when that is collected, and `hold` then frees the slots.
func (d *Decision) renew() {
	ctx, stop := context.WithCancel(context.Background())
	d.stopRenewing = stop
	runtime.AddCleanup(d, func(stop context.CancelFunc) { stop() }, stop)
	go d.check.keepOpen(ctx)
}
