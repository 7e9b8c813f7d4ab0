package state

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
)

// The cluster's file has a version of its own, so that an adapter that does not know the file
// can still read the pods.
const (
	clusterFile    = "cluster.json"
	clusterVersion = 1
)

type clusterRecord struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
}

// LoadCluster returns the ID of the pods' cluster, which is empty if none is on record.
func (d *Dir) LoadCluster() (string, error) {
	path := filepath.Join(d.root, clusterFile)
	var record clusterRecord
	switch err := load(path, &record); {
	case errors.Is(err, fs.ErrNotExist):
		return "", nil
	case err != nil:
		return "", err
	case record.Version != clusterVersion:
		return "", fmt.Errorf("%s has state version %d, and this adapter reads only %d",
			path, record.Version, clusterVersion)
	}
	return record.ID, nil
}

// SaveCluster stores the ID of the pods' cluster, durably.
func (d *Dir) SaveCluster(id string) error {
	return save(filepath.Join(d.root, clusterFile), clusterRecord{Version: clusterVersion, ID: id})
}
