//! The released items of `farnode-dev`. This file never changes; see main.rs.

use std::{
    fmt::{Debug, Display},
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
    sync::Arc,
};

use farnode_dev::{Args, Error, Progress, control_plane, janitor, process, programs};
use kube::Client;
use serde::{Serialize, de::DeserializeOwned};

// farnode_dev

async fn run(args: Args) -> Result<(), Error> {
    farnode_dev::run(args).await
}

// farnode_dev::Args

fn args_traits()
where
    Args: Debug + Send + Sync + clap::Args,
{
}

// farnode_dev::Error

fn error_traits()
where
    Error: Debug + Display + Send + Sync + std::error::Error,
{
}

// farnode_dev::Progress

fn progress_traits()
where
    Progress: Default + Send + Sync,
{
}

const _: fn(&Progress, &str) = Progress::step;
const _: fn(&Progress, &str) = Progress::note;
const _: fn(&Progress) = Progress::finish;

// farnode_dev::control_plane

const _: fn(&str, &str) -> Result<(), Error> = control_plane::check_platform;

async fn control_plane_client(kubeconfig: &Path) -> Result<Client, Error> {
    control_plane::client(kubeconfig).await
}

const _: fn() -> Result<u16, Error> = control_plane::free_port;

async fn control_plane_wait_until(
    what: &str,
    processes: &mut [process::Process],
    done: impl AsyncFnMut() -> bool,
) -> Result<(), Error> {
    control_plane::wait_until(what, processes, done).await
}

// farnode_dev::control_plane::ControlPlane

fn control_plane_control_plane_fields(this: control_plane::ControlPlane) {
    let _: PathBuf = this.kubeconfig;
    let _: Vec<process::Process> = this.processes;
}

fn control_plane_control_plane_traits()
where
    control_plane::ControlPlane: Send + Sync,
{
}

async fn control_plane_control_plane_start(
    dir: &Path,
    programs: &programs::Programs,
    janitor: &Arc<janitor::Janitor>,
    progress: &Progress,
) -> Result<control_plane::ControlPlane, Error> {
    control_plane::ControlPlane::start(dir, programs, janitor, progress).await
}

// farnode_dev::janitor

const _: &str = janitor::SUBCOMMAND;
const _: fn() -> std::io::Result<()> = janitor::run;

// farnode_dev::janitor::Chore

fn janitor_chore_variants() {
    let _: fn(u32) -> janitor::Chore = janitor::Chore::Kill;
    let _: fn(u32) -> janitor::Chore = janitor::Chore::Spare;
    let _: fn(PathBuf) -> janitor::Chore = janitor::Chore::Halt;
    let _: fn(PathBuf) -> janitor::Chore = janitor::Chore::Delete;
}

fn janitor_chore_traits()
where
    janitor::Chore: DeserializeOwned + Send + Serialize + Sync,
{
}

// farnode_dev::janitor::Janitor

fn janitor_janitor_traits()
where
    janitor::Janitor: Send + Sync,
{
}

const _: fn(&Path) -> Result<janitor::Janitor, Error> = janitor::Janitor::start;
const _: fn(&janitor::Janitor, janitor::Chore) = janitor::Janitor::add;

// farnode_dev::process::Process

fn process_process_fields(this: process::Process) {
    let _: String = this.name;
    let _: PathBuf = this.log;
}

fn process_process_traits()
where
    process::Process: Send + Sync,
{
}

const _: fn(&str, Command, &Path, &Arc<janitor::Janitor>) -> Result<process::Process, Error> =
    process::Process::start;
const _: fn(&mut process::Process) -> Result<(), Error> = process::Process::restart;
const _: fn(&process::Process) -> Option<u32> = process::Process::pid;
const _: fn(&mut process::Process) -> Option<ExitStatus> = process::Process::exited;
const _: fn(&mut process::Process) -> Result<(), Error> = process::Process::check;
const _: fn(&process::Process) -> String = process::Process::last_words;
const _: fn(&mut process::Process) = process::Process::kill;

// farnode_dev::programs

const _: programs::Program = programs::API_SERVER;
const _: programs::Program = programs::BUBBLEWRAP;
const _: programs::Program = programs::CONTROLLER_MANAGER;
const _: &[programs::Program] = programs::CONTROL_PLANE;
const _: programs::Program = programs::ETCD;
const _: programs::Program = programs::GRPCURL;
const _: programs::Program = programs::HELM;
const _: programs::Program = programs::KUBECTL;
const _: programs::Program = programs::PROMETHEUS;
const _: programs::Program = programs::SCHEDULER;

// farnode_dev::programs::Program

fn programs_program_fields(this: programs::Program) {
    let _: &'static str = this.name;
}

fn programs_program_traits()
where
    programs::Program: Clone + Copy + Debug + PartialEq + Send + Sync,
{
}

// farnode_dev::programs::Programs

fn programs_programs_traits()
where
    programs::Programs: Send + Sync,
{
}

const _: fn(&programs::Programs, &programs::Program) -> Result<PathBuf, Error> =
    programs::Programs::path;

async fn programs_programs_find(
    sources: &programs::Sources,
    required: &[programs::Program],
    progress: &Progress,
) -> Result<programs::Programs, Error> {
    programs::Programs::find(sources, required, progress).await
}

// farnode_dev::programs::Sources

fn programs_sources_traits()
where
    programs::Sources: Clone + Send + Sync,
{
}

const _: fn(Option<PathBuf>) -> Result<programs::Sources, Error> =
    programs::Sources::from_environment;
