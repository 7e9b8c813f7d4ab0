package provider_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"

	pb "farnode.dev/provider/providerv1"
)

type configurable struct{ *plain }

func (configurable) ConfigureNode(_ context.Context, node *corev1.Node) {
	node.Spec.ProviderID = "fake://far"
	node.Labels["zone"], node.Labels["type"] = "a", "virtual-kubelet"
	node.Status.Capacity = corev1.ResourceList{"pods": resource.MustParse("20")}
	node.Status.Conditions[0].Status = corev1.ConditionFalse
	node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP}}
}

type nodeReporter chan func(*corev1.Node)

func (nodeReporter) Ping(context.Context) error { return errors.New("no route") }

func (r nodeReporter) NotifyNodeStatus(_ context.Context, report func(*corev1.Node)) { r <- report }

func (s *served) nodes() func() *pb.Node {
	stream, err := s.WatchNodes(s.ctx, &pb.WatchNodesRequest{})
	must(s.t, err)
	return func() *pb.Node {
		page, err := stream.Recv()
		must(s.t, err)
		return page.Nodes[0]
	}
}

func TestANodeWithNoNodeProviderIsConfiguredAndReady(t *testing.T) {
	node := serve(t, configurable{newPlain()}).nodes()()
	equal(t, fmt.Sprint(node.Capacity, node.Labels, node.Conditions, node.Addresses), "map[pods:20] map[zone:a] [] []")
}

func TestANodeProvidersStatusAndPingAreRelayed(t *testing.T) {
	reporter := make(nodeReporter, 1)
	s := serveWith(t, newConfig(t), configurable{newPlain()}, reporter)
	next := s.nodes()
	equal(t, next().Conditions[0].Status, pb.ConditionStatus_CONDITION_STATUS_FALSE)
	(<-reporter)(&corev1.Node{Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}}})
	node := next()
	equal(t, node.Conditions[0].Status, pb.ConditionStatus_CONDITION_STATUS_TRUE)
	equal(t, node.Name+" "+node.ProviderId, "far fake://far")
	_, err := s.Ping(s.ctx, &pb.PingRequest{})
	hasCode(t, err, codes.Unavailable)
}

func TestListersFollowWhatIsDelivered(t *testing.T) {
	s := serve(t, newPlain())
	apply := func(key, manifest string) error {
		_, err := s.ApplyObject(s.ctx, &pb.ApplyObjectRequest{Key: key, Uid: "u", Digest: "d", ManifestJson: manifest})
		return err
	}
	must(t, apply("ConfigMap/ns/a", `{"data": {"k": "old"}}`))
	must(t, apply("ConfigMap/ns/a", `{"data": {"k": "new"}}`))
	must(t, apply("Secret/ns/a", `{"data": {"k": "c2VzYW1l"}}`))
	configMap, err := s.listers.ConfigMaps.ConfigMaps("ns").Get("a")
	must(t, err)
	secret, err := s.listers.Secrets.Secrets("ns").Get("a")
	must(t, err)
	equal(t, configMap.Data["k"]+" "+string(secret.Data["k"]), "new sesame")

	err = apply("Secret/ns/a", `{"data": {"k": "sesame!"}}`)
	hasCode(t, err, codes.InvalidArgument)
	equal(t, strings.Contains(err.Error(), "sesame"), false)
	_, err = s.DeleteObject(s.ctx, &pb.DeleteObjectRequest{Key: "Secret/ns/a"})
	must(t, err)
	_, err = s.listers.Secrets.Secrets("ns").Get("a")
	equal(t, apierrors.IsNotFound(err), true)
	_, err = s.ApplyObject(s.ctx, &pb.ApplyObjectRequest{Key: "Secret/ns/a", Uid: "u", Digest: "d", ManifestJson: "{}", MustExist: true})
	hasCode(t, err, codes.FailedPrecondition)

	s.start(sample("1", "p", never))
	pod, err := s.listers.Pods.Pods("ns").Get("p")
	must(t, err)
	equal(t, pod.Status.Phase, corev1.PodRunning)
}

func TestOnlyWhatTheProviderHasAndDoesNotDisownIsDeclared(t *testing.T) {
	config := newConfig(t)
	config.Without = []pb.Capability{pb.Capability_CAPABILITY_STATS}
	s := serveWith(t, config, &notifying{plain: newPlain()}, nil)
	info, err := s.GetInfo(s.ctx, &pb.GetInfoRequest{})
	must(t, err)
	equal(t, slices.Contains(info.Capabilities, pb.Capability_CAPABILITY_LOGS), true)
	equal(t, slices.Contains(info.Capabilities, pb.Capability_CAPABILITY_EXEC), false)
	_, err = s.Stats(s.ctx, &pb.StatsRequest{NodeName: "far"})
	hasCode(t, err, codes.Unimplemented)
	stream, err := s.Exec(s.ctx)
	must(t, err)
	_, err = stream.Recv()
	hasCode(t, err, codes.Unimplemented)
}

func TestARateOfCPUIsAddedUp(t *testing.T) {
	s := serve(t, &notifying{plain: newPlain()})
	pod := sample("1", "p", always)
	pod.ManifestJson = fmt.Sprintf(`{"metadata": {"creationTimestamp": %q}}`, time.Now().Add(-time.Hour).Format(time.RFC3339))
	s.start(pod)
	for range 2 {
		response, err := s.Stats(s.ctx, &pb.StatsRequest{NodeName: "far"})
		must(t, err)
		used := response.Containers[0]
		equal(t, used.Uid, "1")
		equal(t, used.Usage.MemoryBytes, 4096)
		half := used.Usage.Time.AsTime().Sub(used.StartedAt.AsTime()) / 2
		equal(t, (time.Duration(used.Usage.CpuNanoseconds)-half).Abs() < time.Second, true)
	}
}
