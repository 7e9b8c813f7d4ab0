// Package adapter serves farnode's provider services from a virtual-kubelet provider.
//
// A mutation only records what is wanted. Each pod has a worker that brings the provider in line with its record.
package adapter

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/node"
	"github.com/virtual-kubelet/virtual-kubelet/node/nodeutil"
	"google.golang.org/grpc"
	listers "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"

	"farnode.dev/provider/internal/feed"
	"farnode.dev/provider/internal/state"
	"farnode.dev/provider/internal/turns"
	pb "farnode.dev/provider/providerv1"
)

// How many GetPodStatus calls run at once.
const pollers = 10

// Options are described at provider.Config.
type Options struct {
	Name, Version, Node      string
	PollInterval, ListingLag time.Duration
	Without                  []pb.Capability
	VolumeTypes              []string
	IgnoredFields            []string
	KeepsPods                bool
}

// Adapter implements the four services.
type Adapter struct {
	pb.UnimplementedNodeProviderServer
	pb.UnimplementedPodProviderServer
	pb.UnimplementedObjectProviderServer
	pb.UnimplementedStreamProviderServer

	// ctx is given to the provider in place of a caller's context, since providers keep it for work that outlasts the
	// call.
	ctx context.Context
	// shutDown lets the creations finish, and then ends ctx.
	shutDown  func()
	creations creations
	workers   sync.WaitGroup

	options      Options
	capabilities []pb.Capability
	provider     node.PodLifecycleHandler
	nodeProvider node.NodeProvider
	// notifies is set if the provider has NotifyPods.
	notifies bool
	// polling is a semaphore for the GetPodStatus calls that run at once.
	polling chan struct{}

	dir        *state.Dir
	cluster    servedCluster
	turns      turns.Turns
	tombstones turns.Tombstones
	index      index
	meter      meter

	nodes   feed.Feed[*pb.Node]
	pods    feed.Feed[*pb.PodStatus]
	objects feed.Feed[*pb.ObjectStatus]

	// What the provider's listers read.
	podCache, configMaps, secrets cache.Indexer
}

// Start builds the provider and finds its pods again. Snapshots are whole once it has returned.
func Start(
	ctx context.Context,
	dir *state.Dir,
	options Options,
	newProvider func(nodeutil.ProviderConfig) (node.PodLifecycleHandler, node.NodeProvider, error),
) (*Adapter, error) {
	a := &Adapter{
		options: options, dir: dir, polling: make(chan struct{}, pollers),
		podCache: newCache(), configMaps: newCache(), secrets: newCache(),
	}
	var err error
	a.cluster.id, err = dir.LoadCluster()
	if err = errors.Join(err, a.loadPods()); err != nil {
		return nil, fmt.Errorf("cannot read --state-dir: %w", err)
	}
	offered := blankNode(options.Node)
	a.provider, a.nodeProvider, err = newProvider(nodeutil.ProviderConfig{
		Pods:       listers.NewPodLister(a.podCache),
		ConfigMaps: listers.NewConfigMapLister(a.configMaps),
		Secrets:    listers.NewSecretLister(a.secrets),
		Services:   listers.NewServiceLister(newCache()),
		Node:       offered,
	})
	if err == nil && a.provider == nil {
		err = errors.New("it is nil")
	}
	if err != nil {
		return nil, fmt.Errorf("cannot create the provider: %w", err)
	}
	var cancel context.CancelFunc
	a.ctx, cancel = context.WithCancel(context.WithoutCancel(ctx))
	a.shutDown = sync.OnceFunc(func() {
		a.creations.close()
		cancel()
	})
	context.AfterFunc(ctx, a.shutDown)
	a.capabilities = capabilities(a.provider, options.Without)
	a.offerNode(offered)
	if notifier, ok := a.provider.(node.PodNotifier); ok {
		a.notifies = true
		notifier.NotifyPods(a.ctx, a.notified)
	}
	if err := a.adoptPods(); err != nil {
		a.shutDown()
		return nil, err
	}
	for _, p := range a.index.all() {
		a.workers.Go(p.work)
	}
	return a, nil
}

// Register adds the services to a server.
func (a *Adapter) Register(server grpc.ServiceRegistrar) {
	pb.RegisterNodeProviderServer(server, a)
	pb.RegisterPodProviderServer(server, a)
	pb.RegisterObjectProviderServer(server, a)
	pb.RegisterStreamProviderServer(server, a)
}

// Close stops the workers, and leaves the pods as they are. It does not wait long for a provider that hangs.
func (a *Adapter) Close() {
	a.shutDown()
	awaitGroup(&a.workers, answerTimeout)
}

func capabilities(provider any, without []pb.Capability) []pb.Capability {
	declared := []pb.Capability{
		pb.Capability_CAPABILITY_PODS,
		pb.Capability_CAPABILITY_DURABLE,
		pb.Capability_CAPABILITY_ENVIRONMENT,
		pb.Capability_CAPABILITY_INIT_CONTAINERS,
		pb.Capability_CAPABILITY_SIDECARS,
		pb.Capability_CAPABILITY_PROBES,
		pb.Capability_CAPABILITY_HOOKS,
		pb.Capability_CAPABILITY_CONFIG_MAPS,
		pb.Capability_CAPABILITY_SECRETS,
	}
	for capability, served := range map[pb.Capability]bool{
		pb.Capability_CAPABILITY_LOGS:         is[logSource](provider),
		pb.Capability_CAPABILITY_EXEC:         is[executor](provider),
		pb.Capability_CAPABILITY_ATTACH:       is[attacher](provider),
		pb.Capability_CAPABILITY_PORT_FORWARD: is[forwarder](provider),
		pb.Capability_CAPABILITY_STATS:        is[statsSource](provider),
	} {
		if served {
			declared = append(declared, capability)
		}
	}
	slices.Sort(declared)
	return slices.DeleteFunc(declared, func(capability pb.Capability) bool { return slices.Contains(without, capability) })
}

func is[T any](value any) bool {
	_, ok := value.(T)
	return ok
}

func (a *Adapter) can(capability pb.Capability) bool {
	return slices.Contains(a.capabilities, capability)
}

func newCache() cache.Indexer {
	return cache.NewIndexer(cache.MetaNamespaceKeyFunc, cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc})
}

// await returns when done is closed, or else after limit.
func await(done <-chan struct{}, limit time.Duration) {
	select {
	case <-done:
	case <-time.After(limit):
	}
}

// awaitGroup returns when the group is idle, or else after limit.
func awaitGroup(group *sync.WaitGroup, limit time.Duration) {
	idle := make(chan struct{})
	go func() {
		group.Wait()
		close(idle)
	}()
	await(idle, limit)
}
