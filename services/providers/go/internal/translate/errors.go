package translate

import (
	"context"
	"errors"

	"github.com/virtual-kubelet/virtual-kubelet/errdefs"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// errdefs follows only Cause, and errors.As only Unwrap. Providers wrap in both ways.

// IsNotFound says whether the error, or one inside it, is errdefs' NotFound.
func IsNotFound(err error) bool {
	inner, ok := errors.AsType[errdefs.ErrNotFound](err)
	return errdefs.IsNotFound(err) || ok && inner.NotFound()
}

// IsInvalid says whether the error, or one inside it, is errdefs' InvalidInput.
func IsInvalid(err error) bool {
	inner, ok := errors.AsType[errdefs.ErrInvalidInput](err)
	return errdefs.IsInvalidInput(err) || ok && inner.InvalidInput()
}

// Error gives a provider's error a status code. A code that the error has from the provider's own back end is not
// passed on, since it would mean something else here.
func Error(err error, notFound, otherwise codes.Code) error {
	code := otherwise
	switch {
	case err == nil:
		return nil
	case IsInvalid(err):
		code = codes.InvalidArgument
	case IsNotFound(err):
		code = notFound
	case errors.Is(err, context.DeadlineExceeded):
		code = codes.DeadlineExceeded
	}
	return status.Error(code, Text(err.Error()))
}

// ExitCode finds a command's exit code in an error of k8s.io/utils/exec, client-go or os/exec.
func ExitCode(err error) (int32, bool) {
	var kubernetes interface{ ExitStatus() int }
	var standard interface{ ExitCode() int }
	code := -1
	if errors.As(err, &kubernetes) {
		code = kubernetes.ExitStatus()
	} else if errors.As(err, &standard) {
		code = standard.ExitCode()
	}
	return int32(min(code, 255)), code >= 0
}
