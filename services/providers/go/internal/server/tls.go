package server

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
)

var defaultPeers = []string{"farnode-node-controller", "farnode-sync", "farnode-admin"}

// mutualTLS returns nil if there is to be none.
func mutualTLS(options Options) ([]grpc.ServerOption, error) {
	files := []string{options.CertFile, options.KeyFile, options.CAFile}
	if strings.Join(files, "") == "" {
		if len(options.AllowPeers) > 0 {
			return nil, errors.New("--allow-peer needs TLS: a peer is known by its certificate")
		}
		return nil, nil
	}
	if slices.Contains(files, "") {
		return nil, errors.New("give all of --tls-cert-file, --tls-key-file and --tls-ca-file, or none")
	}
	first, err := loadTLS(options)
	if err != nil {
		return nil, err
	}
	var current atomic.Pointer[tls.Config]
	current.Store(first)
	reload := func(*tls.ClientHelloInfo) (*tls.Config, error) {
		// Halfway through a renewal, the certificate and the key do not match.
		if fresh, err := loadTLS(options); err != nil {
			slog.Warn("keeping the last good TLS files", "error", err)
		} else {
			current.Store(fresh)
		}
		return current.Load(), nil
	}

	allowed := options.AllowPeers
	if len(allowed) == 0 {
		allowed = defaultPeers
	}
	return []grpc.ServerOption{
		grpc.Creds(credentials.NewTLS(&tls.Config{GetConfigForClient: reload})),
		grpc.UnaryInterceptor(func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			if err := admit(ctx, allowed); err != nil {
				return nil, err
			}
			return next(ctx, request)
		}),
		grpc.StreamInterceptor(func(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
			if err := admit(stream.Context(), allowed); err != nil {
				return err
			}
			return next(service, stream)
		}),
	}, nil
}

func loadTLS(options Options) (*tls.Config, error) {
	pair, err := tls.LoadX509KeyPair(options.CertFile, options.KeyFile)
	if err != nil {
		return nil, fmt.Errorf("--tls-cert-file %s with --tls-key-file %s: %w", options.CertFile, options.KeyFile, err)
	}
	bundle, err := os.ReadFile(options.CAFile)
	if err != nil {
		return nil, fmt.Errorf("--tls-ca-file: %w", err)
	}
	authorities := x509.NewCertPool()
	if !authorities.AppendCertsFromPEM(bundle) {
		return nil, fmt.Errorf("--tls-ca-file: %s holds no PEM certificate", options.CAFile)
	}
	return &tls.Config{
		Certificates: []tls.Certificate{pair},
		ClientCAs:    authorities,
		ClientAuth:   tls.RequireAndVerifyClientCert,
		MinVersion:   tls.VersionTLS12,
		NextProtos:   []string{"h2"},
	}, nil
}

func admit(ctx context.Context, allowed []string) error {
	var names []string
	if caller, ok := peer.FromContext(ctx); ok {
		if info, ok := caller.AuthInfo.(credentials.TLSInfo); ok && len(info.State.PeerCertificates) > 0 {
			names = info.State.PeerCertificates[0].DNSNames
		}
	}
	for _, name := range names {
		if slices.ContainsFunc(allowed, func(other string) bool { return strings.EqualFold(name, other) }) {
			return nil
		}
	}
	return status.Errorf(codes.PermissionDenied, "none of the DNS names in the caller's certificate, %q, is in --allow-peer", names)
}
