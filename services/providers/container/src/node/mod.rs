//! What a node's pods share: one user namespace with its id map, and one network.

pub mod access;
pub mod dial;
pub mod id_range;
pub mod ids;
pub mod links;
pub mod namespaces;
pub mod network_settings;
pub mod node_net;
pub mod pasta;
pub mod services;
pub mod switch;
pub mod watchdog;

use std::{
    io,
    path::{Path, PathBuf},
    process::Command,
};

use farnode_pod_runner::{files, state::StateDir};
use rustix::process::geteuid;

use self::{
    access::NodeAccess,
    id_range::IdRange,
    ids::{IdMap, IdMapUse},
    namespaces::{Namespaces, NewNamespaces},
};
use crate::{
    error::ContainerProviderError,
    layout::{Layout, read_json, write_json},
    subprocess::{helper_command, run_to_end},
};

/// A node's namespaces, held open from outside.
pub struct Node {
    pub layout: Layout,
    pub ids: IdMap,
    namespaces: Namespaces,
    /// What the node's root must be able to reach.
    needed_paths: Vec<PathBuf>,
}

impl Node {
    /// Finds the namespaces that the state directory's pods are in, or makes new ones if nothing
    /// holds any.
    pub async fn open(
        state: &StateDir,
        flag: Option<IdRange>,
    ) -> Result<Self, ContainerProviderError> {
        let layout = Layout(state.path().to_owned());
        let unusable = |error| ContainerProviderError::State(state.path().to_owned(), error);
        let held = Namespaces::find(&layout, &state.pods().map_err(unusable)?).await;
        if held.is_none() {
            // A pasta that is still running serves a network that nobody can enter any more.
            pasta::Pasta::stop(&layout).await.map_err(unusable)?;
        }

        let recorded = read_json(&layout.ids()).map_err(unusable)?;
        let usage = match held {
            Some(_) => IdMapUse::InUse,
            None => IdMapUse::Unused,
        };
        let chosen = IdMap::choose(recorded, flag, usage).map_err(ContainerProviderError::Setup)?;
        if let Some(advice) = chosen.advice {
            tracing::warn!(
                "there is no range of subordinate ids, so only containers that run as root can \
                 start, and their changes of user are faked: {advice}"
            );
        }

        let node = Self::with(layout, chosen.map, held)?;
        if node.ids.other_user().is_some() {
            state.allow_traversal().map_err(unusable)?;
        }
        Ok(node)
    }

    /// A node for working on the state directory's files. Its namespaces are new, but have the
    /// pods' id map, so files show the owners that pods see.
    pub fn for_files(
        layout: Layout,
        flag: Option<IdRange>,
    ) -> Result<Self, ContainerProviderError> {
        let recorded = read_json(&layout.ids())
            .map_err(|error| ContainerProviderError::State(layout.0.clone(), error))?;
        // A provider may be running, so a recorded map stays as it is.
        let chosen = IdMap::choose(recorded, flag, IdMapUse::InUse)
            .map_err(ContainerProviderError::Setup)?;
        Self::with(layout, chosen.map, None)
    }

    /// Makes the namespaces unless some are `held`, and records the id map.
    fn with(
        layout: Layout,
        ids: IdMap,
        held: Option<Namespaces>,
    ) -> Result<Self, ContainerProviderError> {
        let namespaces = match held {
            Some(namespaces) => namespaces,
            None => Namespaces::create(&ids).map_err(ContainerProviderError::Setup)?,
        };
        let unusable = |error| ContainerProviderError::State(layout.0.clone(), error);
        write_json(&layout.ids(), &ids).map_err(unusable)?;
        layout.create(ids.other_user()).map_err(unusable)?;
        Ok(Self {
            needed_paths: vec![layout.0.clone()],
            layout,
            ids,
            namespaces,
        })
    }

    /// Lets the node's root reach a path, even through directories that are closed to it.
    pub fn expose(&mut self, path: &Path) {
        self.needed_paths.push(path.to_owned());
    }

    /// Lets the node's root run a program, and load the libraries that were installed with it.
    pub fn expose_program(&mut self, program: &Path) {
        self.expose(program);
        // The program is PREFIX/bin/NAME, and its libraries are in PREFIX/lib.
        if let Some(prefix) = program.ancestors().nth(2) {
            let libraries = prefix.join("lib");
            if libraries.is_dir() {
                self.expose(&libraries);
            }
        }
    }

    /// What a process needs to enter the node. It is valid for as long as this process lives.
    pub fn access(&self) -> NodeAccess {
        NodeAccess::new(
            &self.namespaces,
            self.layout.clone(),
            self.ids.highest(),
            self.needed_paths.clone(),
        )
    }

    /// The command for a helper's task that enters the node.
    pub fn helper(&self, task: &str) -> io::Result<Command> {
        let mut command = helper_command(task);
        command.arg(serde_json::to_string(&self.access())?);
        Ok(command)
    }

    /// Finds out now, and not at each pod, whether containers can be made here.
    pub fn trial(&self, runc: &Path) -> io::Result<()> {
        run_to_end(self.helper("trial")?.arg(runc))
    }

    /// Brings the image store down to its limit. It blocks until a helper has done so.
    pub fn collect_images(&self) -> io::Result<()> {
        run_to_end(&mut self.helper("collect")?)
    }

    /// Deletes a tree in the state directory, whoever in the node owns its files.
    pub fn remove_tree(&self, path: &Path) -> io::Result<()> {
        match files::remove_tree(path) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                run_to_end(self.helper("remove")?.arg(path))
            }
            result => result,
        }
    }
}

/// Fails, saying what to try, if a node's namespaces cannot be made on this machine.
pub fn check_machine() -> Result<(), String> {
    NewNamespaces::create()?;
    Ok(())
}

/// Fails if the state directory is another user's. Call it before anything is written, or root
/// would leave files there that the owner cannot replace.
pub fn refuse_other_user(dir: &Path) -> Result<(), ContainerProviderError> {
    let layout = Layout(dir.to_owned());
    let recorded: Option<IdMap> = read_json(&layout.ids())
        .map_err(|error| ContainerProviderError::State(dir.to_owned(), error))?;
    match recorded {
        Some(ids) => ids
            .check_user(geteuid().as_raw())
            .map_err(ContainerProviderError::Setup),
        None => Ok(()),
    }
}
