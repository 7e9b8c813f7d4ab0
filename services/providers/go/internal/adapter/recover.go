package adapter

import (
	"cmp"
	"fmt"
	"log/slog"

	"google.golang.org/protobuf/proto"

	"farnode.dev/provider/internal/state"
	"farnode.dev/provider/internal/translate"
)

// loadPods takes up the pods of the last run.
func (a *Adapter) loadPods() error {
	entries, err := a.dir.Load()
	for _, entry := range entries {
		p := a.newPod(entry.Record, entry.Pod, true)
		if !a.index.add(p, !p.Gone) {
			return fmt.Errorf("%s is one of two pods with the name %s", a.dir.Path(p.uid), p.key)
		}
		p.inherited = p.Attempted
		p.show(p.view)
	}
	return err
}

// adoptPods takes over the pods that the provider has and no record speaks of, such as virtual-kubelet's.
func (a *Adapter) adoptPods() error {
	found, err := a.provider.GetPods(a.ctx)
	if err != nil {
		return fmt.Errorf("cannot list the provider's pods: %w", err)
	}
	revision, err := proto.Marshal(unknownRevision())
	if err != nil {
		return err
	}
	for _, theirs := range found {
		// Several nodes can share a back end.
		if theirs == nil || cmp.Or(theirs.Spec.NodeName, a.options.Node) != a.options.Node {
			continue
		}
		uid := string(theirs.UID)
		if a.index.named(theirs.Namespace, theirs.Name) != nil || a.index.withUID(uid) != nil {
			continue
		}
		if uid == "" {
			slog.Warn("the provider has a pod without a UID; it is adopted if a pod of its name arrives", "namespace", theirs.Namespace, "name", theirs.Name)
			continue
		}
		manifest := theirs.DeepCopy()
		manifest.Spec.NodeName = a.options.Node
		name := cmp.Or(manifest.Annotations[translate.NameAnnotation], manifest.Name)
		p := a.newPod(state.Record{UID: uid, Name: name, Revision: revision, Attempted: true, Created: true, Status: manifest.Status}, manifest, true)
		a.index.add(p, true)
		if err := p.record(); err != nil {
			return err
		}
		slog.Info("adopted a pod", "pod", p.key, "uid", uid)
	}
	return nil
}
