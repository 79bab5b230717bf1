package penstock

import (
	"context"
	"errors"
	"net/http"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// DescribeRPC returns the call for an RPC, or nil to leave it unlimited. The method is as in "/shop.Orders/Get".
type DescribeRPC func(ctx context.Context, method string) *Call

// UnaryServerInterceptor answers a denied RPC with ResourceExhausted and a RetryInfo, or with Unavailable if
// Penstock is away and WhenAway is [Closed]. The rate-limit headers are sent as metadata.
func (c *Client) UnaryServerInterceptor(describe DescribeRPC, options ...Option) grpc.UnaryServerInterceptor {
	how := askingWith(options)
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		var reply any
		err := c.intercept(ctx, describe(ctx, info.FullMethod), how, func(ctx context.Context) (err error) {
			reply, err = handler(ctx, request)
			return err
		})
		return reply, err
	}
}

// StreamServerInterceptor does the same once for each stream, whose reservation lasts until its handler returns.
func (c *Client) StreamServerInterceptor(describe DescribeRPC, options ...Option) grpc.StreamServerInterceptor {
	how := askingWith(options)
	return func(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		call := describe(stream.Context(), info.FullMethod)
		return c.intercept(stream.Context(), call, how, func(ctx context.Context) error {
			return handler(service, streamWithContext{stream, ctx})
		})
	}
}

type streamWithContext struct {
	grpc.ServerStream
	ctx context.Context
}

func (s streamWithContext) Context() context.Context {
	return s.ctx
}

func (c *Client) intercept(ctx context.Context, call *Call, how asking, handle func(context.Context) error) error {
	if call == nil {
		return handle(ctx)
	}
	holdBack(ctx)
	decision, err := c.decide(ctx, call, how)
	switch {
	case errors.Is(err, ErrRefused):
		c.warnings.give("a request cannot be checked: " + err.Error())
		return status.Error(codes.Internal, "the call cannot be checked against its rate limits")
	case err != nil:
		return status.FromContextError(err).Err()
	}
	// It fails only if another interceptor has already sent the headers.
	_ = grpc.SetHeader(ctx, metadata.New(decision.answer.Headers))
	if !decision.Allowed {
		return denialOf(decision)
	}
	defer decision.endRequest()
	err = handle(decision.withUsage(ctx))
	decision.Usage.recordOwnResponse(httpStatusOf(err), nil, false)
	return err
}

func denialOf(decision *Decision) error {
	if decision.Away {
		return status.Error(codes.Unavailable, "the rate limiter is away")
	}
	denial := status.New(codes.ResourceExhausted, "rate limited")
	if decision.RetryAfter > 0 {
		if detailed, err := denial.WithDetails(&errdetails.RetryInfo{RetryDelay: decision.answer.RetryAfter}); err == nil {
			denial = detailed
		}
	}
	return denial.Err()
}

// httpStatusOf gives the codes that a policy may count as overload, and 0 for any other.
func httpStatusOf(err error) int {
	switch code := status.Code(err); {
	case code == codes.ResourceExhausted:
		return http.StatusTooManyRequests
	case code == codes.Unavailable:
		return http.StatusServiceUnavailable
	case code == codes.DeadlineExceeded || errors.Is(err, context.DeadlineExceeded):
		return http.StatusGatewayTimeout
	default:
		return 0
	}
}
