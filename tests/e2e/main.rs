//! End-to-end tests: the real `farnode` program against a real control plane.

#![allow(clippy::unwrap_used)]

mod cache;
mod chart;
mod cli;
mod cluster_services;
mod conformance;
mod conformance_broken;
mod containers;
mod credentials;
mod daemonsets;
mod dev;
mod doc_links;
mod docs;
mod drains;
mod failover;
mod faults;
mod full_disk;
mod handover;
mod harness;
mod in_step;
mod inputs;
mod kubelet;
mod nodes;
mod observability;
mod peers;
mod pods;
mod process;
mod remote_nodes;
mod remote_objects;
mod remote_pods;
mod remote_probes;
mod remote_roles;
mod restarts;
mod run_once;
mod sandbox;
mod second_cluster;
mod sim;
mod sources;
mod streams;
mod taints;
mod tenants;
mod tls;
mod workloads;
