// Package server is a gRPC server with farnode's conventions: addresses, mutual TLS, health, reflection and limits.
package server

import (
	"context"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"
)

const (
	maxRequest  = 64 << 20
	maxResponse = 16 << 20
	// Watches never end by themselves, so calls get only this long to finish at shutdown.
	drainTime = time.Second
)

// Options are the server flags.
type Options struct {
	Address                   string
	CertFile, KeyFile, CAFile string
	AllowPeers                []string
	Insecure                  bool
}

// Server listens from the start, and answers once Serve is called.
type Server struct {
	*grpc.Server
	listener net.Listener
}

// Listen checks the options and takes the address.
func Listen(options Options) (*Server, error) {
	secure, err := mutualTLS(options)
	if err != nil {
		return nil, err
	}
	listener, err := listen(options.Address, secure != nil || options.Insecure)
	if err != nil {
		return nil, err
	}
	return &Server{listener: listener, Server: grpc.NewServer(append(secure,
		grpc.MaxRecvMsgSize(maxRequest),
		grpc.MaxSendMsgSize(maxResponse),
		// Pings end the streams of a caller that vanished. By default, gRPC drops callers that ping for the same reason.
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
	)...)}, nil
}

// Address is where the server listens, with the port that it was given.
func (s *Server) Address() string {
	if s.listener.Addr().Network() == "unix" {
		return "unix:" + s.listener.Addr().String()
	}
	return s.listener.Addr().String()
}

// Serve answers calls until ctx ends.
func (s *Server) Serve(ctx context.Context) error {
	checks := health.NewServer()
	for service := range s.GetServiceInfo() {
		checks.SetServingStatus(service, grpc_health_v1.HealthCheckResponse_SERVING)
	}
	grpc_health_v1.RegisterHealthServer(s, checks)
	reflection.Register(s.Server)

	failed := make(chan error, 1)
	go func() { failed <- s.Server.Serve(s.listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	checks.Shutdown()
	drained := make(chan struct{})
	go func() {
		s.GracefulStop()
		close(drained)
	}()
	select {
	case <-drained:
	case <-time.After(drainTime):
	}
	return nil
}

// Close gives up the address and breaks off all calls.
func (s *Server) Close() {
	s.listener.Close()
	// Stop queues behind a GracefulStop that waits for a handler, and a provider can hold one up for ever.
	go s.Stop()
}
