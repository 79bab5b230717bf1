package penstock

import (
	"context"
	"errors"
	"io"
	"net/http"

	"github.com/felixge/httpsnoop"
)

// An Option changes a middleware or an interceptor.
type Option func(*asking)

// Reserving gives each check a request id, as [Client.Reserve] does. Use it if the limits bill for requests.
func Reserving() Option {
	return func(how *asking) { how.needsID = true }
}

func askingWith(options []Option) asking {
	how := asking{renews: true, forHTTP: true}
	for _, option := range options {
		option(&how)
	}
	return how
}

type usageKey struct{}

// UsageFrom returns the usage to fill in for a request that the middleware or an interceptor has admitted.
// For any other request it returns one that is never sent.
func UsageFrom(ctx context.Context) *Usage {
	if usage, ok := ctx.Value(usageKey{}).(*Usage); ok {
		return usage
	}
	return &Usage{}
}

// withUsage returns a context for the handler. Several middlewares on one request share one usage.
func (d *Decision) withUsage(ctx context.Context) context.Context {
	if outer, ok := ctx.Value(usageKey{}).(*Usage); ok {
		d.Usage, d.sharesUsage = outer, true
		outer.change(func() { outer.isHeldBack = false })
	}
	if d.check.progress().mayBeOpen() {
		d.Usage.change(func() { d.Usage.isReserved = true })
	}
	return context.WithValue(ctx, usageKey{}, d.Usage)
}

// holdBack tells any outer middleware that the work does not begin unless this one admits the request.
func holdBack(ctx context.Context) {
	if outer, ok := ctx.Value(usageKey{}).(*Usage); ok {
		outer.change(func() { outer.isHeldBack = true })
	}
}

// endRequest settles a middleware's reservation, or gives it back if an inner one has kept the work from beginning.
func (d *Decision) endRequest() {
	usage, isUnused := d.Usage, false
	usage.change(func() {
		usage.hasRun = usage.hasRun || !usage.isHeldBack
		isUnused = !usage.hasRun && usage.cost == nil && len(usage.amounts) == 0
	})
	if isUnused {
		d.stopRenewing()
		d.check.giveBackLater()
	} else {
		d.Close()
	}
}

// Middleware answers a denied request with 429 and the server's headers and body. It answers 503 if Penstock is
// away and WhenAway is [Closed], or if the request's context ends first.
// describe returns a request's call, or nil to leave it unlimited.
// A reservation lasts until the handler returns.
func (c *Client) Middleware(describe func(*http.Request) *Call, options ...Option) func(http.Handler) http.Handler {
	how := askingWith(options)
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			call := describe(r)
			if call == nil {
				next.ServeHTTP(w, r)
				return
			}
			holdBack(r.Context())
			decision, err := c.decide(r.Context(), call, how)
			switch {
			case errors.Is(err, ErrRefused):
				c.warnings.give("a request cannot be checked: " + err.Error())
				w.WriteHeader(http.StatusInternalServerError)
			case err != nil || decision.Away && !decision.Allowed:
				w.WriteHeader(http.StatusServiceUnavailable)
			default:
				serve(decision, next, w, r)
			}
		})
	}
}

func serve(decision *Decision, next http.Handler, w http.ResponseWriter, r *http.Request) {
	answer := decision.answer
	for name, value := range answer.Headers {
		w.Header().Set(name, value)
	}
	if !decision.Allowed {
		if answer.DenialContentType != "" {
			w.Header().Set("Content-Type", answer.DenialContentType)
		}
		w.WriteHeader(http.StatusTooManyRequests)
		_, _ = io.WriteString(w, answer.DenialBody)
		return
	}
	defer decision.endRequest()
	r = r.WithContext(decision.withUsage(r.Context()))
	if !decision.check.progress().mayBeOpen() {
		next.ServeHTTP(w, r)
		return
	}
	status := httpsnoop.CaptureMetrics(next, w, r).Code
	decision.Usage.recordOwnResponse(status, w.Header(), errors.Is(r.Context().Err(), context.DeadlineExceeded))
}
