package adapter

import (
	"maps"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"
)

// index finds pods by UID, which is how farnode knows them, and by the name that the provider knows them by.
type index struct {
	mu     sync.Mutex
	byUID  map[string]*pod
	byName map[types.NamespacedName]*pod
}

// add fails if the pod needs its name and another has it.
func (i *index) add(p *pod, needsName bool) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.byUID == nil {
		i.byUID, i.byName = map[string]*pod{}, map[types.NamespacedName]*pod{}
	}
	if needsName {
		if i.byName[p.key] != nil {
			return false
		}
		i.byName[p.key] = p
	}
	i.byUID[p.uid] = p
	return true
}

func (i *index) releaseName(p *pod) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.byName[p.key] == p {
		delete(i.byName, p.key)
	}
}

func (i *index) remove(p *pod) {
	i.releaseName(p)
	i.mu.Lock()
	defer i.mu.Unlock()
	delete(i.byUID, p.uid)
}

func (i *index) withUID(uid string) *pod {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.byUID[uid]
}

func (i *index) named(namespace, name string) *pod {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.byName[types.NamespacedName{Namespace: namespace, Name: name}]
}

func (i *index) all() []*pod {
	i.mu.Lock()
	defer i.mu.Unlock()
	return slices.Collect(maps.Values(i.byUID))
}
