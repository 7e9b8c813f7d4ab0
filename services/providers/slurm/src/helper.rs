//! The processes that the provider and its jobs start, besides other people's programs.

use std::{io, path::PathBuf};

use farnode_pod_runner::{init, state::PodDir};
use rustix::fs::Mode;

use crate::{images::downloader, job, slurm::steps};

/// What the hidden subcommand does. A job can be older than the program that it starts, so these
/// keep their names and arguments.
#[derive(Debug, clap::Subcommand)]
pub enum SlurmHelper {
    /// Be a pod's batch job
    Job {
        /// The pod's directory
        dir: PathBuf,
    },
    /// Be a container's init
    Init,
    /// Join the standard streams to a supervisor's socket
    Bridge {
        /// The socket
        socket: PathBuf,
    },
    /// Download an image
    Download,
}

impl SlurmHelper {
    /// Does its work, on one thread.
    pub async fn run(self) -> io::Result<()> {
        match self {
            Self::Job { dir } => job::run(PodDir(dir)).await,
            Self::Init => {
                // A container has the usual mask, and not the job's.
                rustix::process::umask(Mode::WGRP | Mode::WOTH);
                // Slurm signals every process of a job, and the init has to report how they end.
                init::run(true).await
            }
            Self::Bridge { socket } => steps::bridge(&socket).await,
            Self::Download => downloader::run().await,
        }
    }
}
