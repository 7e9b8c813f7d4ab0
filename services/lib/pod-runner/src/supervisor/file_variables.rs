//! Reads the values of a container's `fileKeyRef` variables from the pod's volumes.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use farnode_core::error::if_present;
use farnode_pod::{env_file, paths};
use farnode_proto::provider::{Container, FileVariable, Pod};

use crate::{open_below::open_below, state::PodDir};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The values of one run, in the order of their variables.
pub struct FileValues(Vec<Option<String>>);

impl FileValues {
    /// The error names the variable and its file, and quotes nothing that is in that.
    pub fn read(dir: &PodDir, spec: &Container) -> Result<Self, String> {
        let values = spec.file_variables.iter().map(|variable| {
            value_of(dir, variable).map_err(|problem| {
                format!(
                    "cannot read the variable {} from {:?} in the volume {}: {problem}",
                    variable.name, variable.path, variable.volume
                )
            })
        });
        values.collect::<Result<_, _>>().map(Self)
    }

    /// The container with the values filled in. It fails if they spoil a `subPathExpr`.
    pub fn fill_in(&self, pod: &Pod, spec: &Container) -> Result<Container, String> {
        let filled = env_file::fill_in(spec, &self.0)?;
        paths::check_one(pod, &filled)?;
        Ok(filled)
    }
}

fn value_of(dir: &PodDir, variable: &FileVariable) -> Result<Option<String>, String> {
    let volume = dir.volumes().join(&variable.volume);
    let text = if_present(read_file(&volume, variable.path.as_ref()));
    let missing = match text.map_err(|error| error.to_string())? {
        None => "there is no such file".to_owned(),
        Some(text) => match env_file::find(&text, &variable.key)? {
            Some(value) => return Ok(Some(value)),
            None => format!("it has no value for the key {}", variable.key),
        },
    };
    if variable.optional {
        Ok(None)
    } else {
        Err(missing)
    }
}

/// The pod decides what is at the path, so no link is followed.
fn read_file(volume: &Path, path: &Path) -> io::Result<String> {
    let file = open_below(&File::open(volume)?, path, None)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        return Err(io::Error::other(
            "it is not a regular file of at most 1 MiB",
        ));
    }
    io::read_to_string(file.take(MAX_FILE_BYTES))
}
