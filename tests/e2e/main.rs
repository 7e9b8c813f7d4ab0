//! End-to-end tests: the real `farnode` program against a real control plane.

#![allow(clippy::unwrap_used)]

mod cache;
mod cli;
mod daemonsets;
mod dev;
mod drains;
mod harness;
mod nodes;
mod pods;
mod process;
mod restarts;
mod sim;
mod taints;
mod workloads;
