package adapter

import (
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"farnode.dev/provider/internal/translate"
)

// servedCluster is the cluster that the pods belong to. Its ID is empty until one has called.
type servedCluster struct {
	mu sync.Mutex
	id string
}

// greet refuses a second cluster while there are pods, since its sync would remove them as orphans.
func (a *Adapter) greet(caller string) error {
	a.cluster.mu.Lock()
	defer a.cluster.mu.Unlock()
	served := a.cluster.id
	if caller == "" || caller == served {
		return nil
	}
	holdsPods := slices.ContainsFunc(a.index.all(), func(p *pod) bool { return !p.current().Removed })
	if served != "" && holdsPods {
		refusal := translate.Text(fmt.Sprintf(
			"this provider holds pods of the cluster %q, and so refuses the cluster %q; "+
				"delete the pods in the first cluster, or use another state directory and node name",
			served, caller))
		slog.Warn(refusal)
		return status.Error(codes.FailedPrecondition, refusal)
	}

	if err := a.dir.SaveCluster(caller); err != nil {
		// A full disk must not cut a cluster off from the pods that it has.
		if !holdsPods {
			return status.Errorf(codes.Unavailable, "cannot record the cluster's ID: %v", err)
		}
		slog.Error("cannot record the cluster's ID", "error", err)
	}
	a.cluster.id = caller
	if served != "" {
		// If the first cluster is still connected, it must call GetInfo again before it sends a pod.
		reason := translate.Text(fmt.Sprintf("this provider now serves the cluster %q", caller))
		a.nodes.DropWatchers(reason)
		a.pods.DropWatchers(reason)
		a.objects.DropWatchers(reason)
	}
	return nil
}
