package adapter

import (
	"context"
	"regexp"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"farnode.dev/provider/internal/feed"
	"farnode.dev/provider/internal/translate"
	pb "farnode.dev/provider/providerv1"
)

// Copies live only in memory. After a restart the snapshot is empty, and farnode delivers them again.

const keyPart = `/[a-zA-Z0-9][-.a-zA-Z0-9]{0,252}`

var objectKey = regexp.MustCompile(`^((ConfigMap|Secret|Service|EndpointSlice)|PersistentVolumeClaim` + keyPart + `)` + keyPart + keyPart + `$`)

// blankObject returns an object with only the key's names, and the cache for its kind.
func (a *Adapter) blankObject(key string) (metav1.Object, cache.Indexer, error) {
	if !objectKey.MatchString(key) {
		return nil, nil, status.Error(codes.InvalidArgument, "a key is KIND/NAMESPACE/NAME, and a claim's ends in /UID")
	}
	parts := strings.Split(key, "/")
	names := metav1.ObjectMeta{Namespace: parts[1], Name: parts[2]}
	switch {
	case parts[0] == "ConfigMap" && a.can(pb.Capability_CAPABILITY_CONFIG_MAPS):
		return &corev1.ConfigMap{ObjectMeta: names}, a.configMaps, nil
	case parts[0] == "Secret" && a.can(pb.Capability_CAPABILITY_SECRETS):
		return &corev1.Secret{ObjectMeta: names}, a.secrets, nil
	}
	return nil, nil, status.Errorf(codes.Unimplemented, "this provider takes no %s", parts[0])
}

func (a *Adapter) ApplyObject(_ context.Context, request *pb.ApplyObjectRequest) (*pb.ApplyObjectResponse, error) {
	object, copies, err := a.blankObject(request.Key)
	if err != nil {
		return nil, err
	}
	if request.Uid == "" || request.Digest == "" {
		return nil, status.Error(codes.InvalidArgument, "an object needs a UID and a digest")
	}
	namespace, name := object.GetNamespace(), object.GetName()
	if err := translate.Decode(request.ManifestJson, object); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	object.SetNamespace(namespace)
	object.SetName(name)
	object.SetUID(types.UID(request.Uid))
	// Providers compare this to notice a change.
	object.SetResourceVersion(request.Digest)
	return &pb.ApplyObjectResponse{}, a.turns.Do(request.Key, request.FencingToken, func() error {
		if _, exists, _ := copies.Get(object); request.MustExist && !exists {
			return status.Errorf(codes.FailedPrecondition, "there is no copy of %s", request.Key)
		}
		if !a.objects.HasRoom(request.Key) {
			return status.Errorf(codes.ResourceExhausted, "this provider holds %d objects already", feed.Limit)
		}
		if err := copies.Update(object); err != nil {
			return err
		}
		a.objects.Set(request.Key, &pb.ObjectStatus{Key: request.Key, Digest: request.Digest})
		return nil
	})
}

func (a *Adapter) DeleteObject(_ context.Context, request *pb.DeleteObjectRequest) (*pb.DeleteObjectResponse, error) {
	object, copies, err := a.blankObject(request.Key)
	if err != nil {
		return nil, err
	}
	return &pb.DeleteObjectResponse{}, a.turns.Do(request.Key, request.FencingToken, func() error {
		a.objects.Delete(request.Key)
		return copies.Delete(object)
	})
}

func (a *Adapter) WatchObjects(_ *pb.WatchObjectsRequest, stream grpc.ServerStreamingServer[pb.WatchObjectsResponse]) error {
	if !a.can(pb.Capability_CAPABILITY_CONFIG_MAPS) && !a.can(pb.Capability_CAPABILITY_SECRETS) {
		return status.Error(codes.Unimplemented, "this provider takes no objects")
	}
	return a.objects.Watch(stream.Context(), func(page feed.Page[*pb.ObjectStatus]) error {
		return stream.Send(&pb.WatchObjectsResponse{Objects: page.Items, Removed: page.Removed, SnapshotComplete: page.Complete})
	})
}
