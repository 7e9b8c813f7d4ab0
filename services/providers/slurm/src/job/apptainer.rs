//! The Apptainer command that runs a container's init.
//!
//! It is told only of the image and the mounts. The container's command and variables go to the
//! init through a socket, so other users cannot see them here, and Apptainer's scripts never do.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
};

use farnode_pod_runner::{
    files,
    init::{ContainerSetup, ExpectedMount},
    mounts::{Mounts, absolute},
};
use farnode_proto::provider::Container;
use tokio::process::Command;

use super::variables;
use crate::{image_file::ImageFile, settings::JobSettings};

/// Where a container has what is farnode's. No volume can be mounted there.
const OWN: &str = "/.farnode";

const HOME: &str = "/.farnode/home";

/// Where Apptainer puts the libraries of the machine's GPU driver.
const DRIVER_LIBRARIES: &str = "/.singularity.d/libs";

/// Has a container find the GPU driver's libraries. Inherited variables already lead to them.
pub fn add_driver_libraries(env: &mut BTreeMap<String, String>, inherits: bool) {
    match env.get_mut("LD_LIBRARY_PATH") {
        Some(path) if !path.is_empty() => *path = format!("{path}:{DRIVER_LIBRARIES}"),
        None if inherits => {}
        _ => {
            env.insert("LD_LIBRARY_PATH".to_owned(), DRIVER_LIBRARIES.to_owned());
        }
    }
}

/// One run of a container.
pub struct ApptainerRun<'a> {
    pub settings: &'a JobSettings,
    pub image: &'a ImageFile,
    /// The container's own directory on the compute node, which each run begins anew.
    pub scratch: PathBuf,
    /// The pod's /dev/shm.
    pub shared_memory: PathBuf,
    pub hostname: String,
    pub hosts_file: String,
    pub has_gpus: bool,
    pub is_read_only: bool,
}

impl ApptainerRun<'_> {
    pub fn working_dir(&self, spec: &Container) -> PathBuf {
        match &self.image.config {
            Some(config) if spec.working_dir.is_empty() => absolute(&config.working_dir),
            _ => absolute(&spec.working_dir),
        }
    }

    /// `HOME`, and then the image's variables.
    pub fn default_variables(&self) -> Vec<(String, String)> {
        let mut variables = vec![("HOME".to_owned(), HOME.to_owned())];
        for entry in self.image.config.iter().flat_map(|config| &config.env) {
            if let Some((name, value)) = entry.split_once('=') {
                variables.push((name.to_owned(), value.to_owned()));
            }
        }
        variables
    }

    /// A command that runs the farnode program in the container, and what its init must do there.
    pub fn command(&self, mounts: &mut Mounts) -> io::Result<(Command, ContainerSetup)> {
        self.add_own_files(mounts)?;
        mounts.make_mount_points(None)?;

        let program = self.settings.apptainer.clone().unwrap_or_default();
        if !program.exists() {
            let why = format!("the compute node has no {}", program.display());
            return Err(io::Error::other(why));
        }
        let mut apptainer = Command::new(program);
        apptainer
            .env_clear()
            .envs(&self.settings.tool_variables)
            .env("APPTAINER_TMPDIR", &self.scratch)
            .env("APPTAINER_CONFIGDIR", self.scratch.join("config"))
            .current_dir("/")
            .args(["--silent", "exec", "--containall", "--no-init", "--no-eval"])
            .args(["--no-mount=home,cwd,tmp,hostfs,bind-paths", "--pwd=/"])
            .arg(format!("--hostname={}", self.hostname));
        if !self.is_read_only {
            apptainer.arg("--writable-tmpfs");
        }
        if self.has_gpus {
            let is_amd = variables::is_amd(&self.settings.gpu_resource);
            apptainer.arg(if is_amd { "--rocm" } else { "--nv" });
        }
        // Most installations mount a SIF file with FUSE, and fail if that is closed.
        if File::options()
            .read(true)
            .write(true)
            .open("/dev/fuse")
            .is_err()
        {
            apptainer.arg("--unsquash");
        }

        let setup = add_mounts(&mut apptainer, mounts)?;
        let farnode = add_farnode(&mut apptainer, &self.settings.program)?;
        apptainer.arg(&self.image.path).args(farnode);
        Ok((apptainer, setup))
    }

    fn add_own_files(&self, mounts: &mut Mounts) -> io::Result<()> {
        files::remove_tree(&self.scratch)?;
        for (name, target) in [("tmp", "/tmp"), ("home", HOME)] {
            files::private_dir(&self.scratch.join(name))?;
            mounts.add_default(self.scratch.join(name), target.into(), true)?;
        }
        files::private_dir(&self.shared_memory)?;
        // Apptainer takes a mount from /dev to /dev for a device, and leaves it out.
        let link = self.scratch.join("shm");
        symlink(&self.shared_memory, &link)?;
        mounts.add_default(link, "/dev/shm".into(), true)?;

        let hosts = self.scratch.join("hosts");
        fs::write(&hosts, &self.hosts_file)?;
        mounts.add_default(hosts, "/etc/hosts".into(), true)
    }
}

/// Mounts the container's volumes, and returns what is left for its init to do.
fn add_mounts(apptainer: &mut Command, mounts: &Mounts) -> io::Result<ContainerSetup> {
    let mut setup = ContainerSetup::default();
    for (index, bind) in mounts.binds.iter().enumerate() {
        let mut target = bind.target.clone();
        // Apptainer cannot make a mount point in its /dev, so a link stands there.
        let is_in_dev = target.starts_with("/dev") && target != Path::new("/dev/shm");
        if is_in_dev && mounts.enclosing(&target).is_none() {
            target = Path::new(OWN).join("mounts").join(index.to_string());
            setup.links.push((bind.target.clone(), target.clone()));
        }
        apptainer.arg(mount_option(&bind.source, &target, bind.writable));
        if bind.is_untrusted {
            let metadata = bind.handle.metadata()?;
            setup.mounts.push(ExpectedMount {
                path: target,
                device: metadata.dev(),
                inode: metadata.ino(),
            });
        }
    }
    Ok(setup)
}

/// Mounts the farnode program, and returns the words that run it there. An image may have another C
/// library or none, so the program brings the machine's, with its loader.
fn add_farnode(apptainer: &mut Command, program: &Path) -> io::Result<Vec<PathBuf>> {
    let libraries = Path::new(OWN).join("lib");
    let mut words = Vec::new();
    // With this variable, the loader lists what it would load, as for `ldd`.
    let listing = std::process::Command::new(program)
        .arg("--version")
        .env("LD_TRACE_LOADED_OBJECTS", "1")
        .output()?;
    for line in String::from_utf8_lossy(&listing.stdout).lines() {
        let entry = line.trim().rsplit_once(" (").unwrap_or_default().0;
        let (name, source) = entry.split_once(" => ").unwrap_or((entry, entry));
        if !source.starts_with('/') {
            continue;
        }
        let target = libraries.join(Path::new(name).file_name().unwrap_or_default());
        apptainer.arg(mount_option(source.as_ref(), &target, false));
        // Only the loader is named by its path.
        if name.starts_with('/') {
            words = vec![target, "--library-path".into(), libraries.clone()];
        }
    }
    let target = Path::new(OWN).join("farnode");
    apptainer.arg(mount_option(program, &target, false));
    words.push(target);
    Ok(words)
}

/// Apptainer reads the value as a line of CSV.
fn mount_option(source: &Path, target: &Path, writable: bool) -> String {
    let quoted = |path: &Path| path.to_string_lossy().replace('"', "\"\"");
    let access = if writable { "" } else { ",ro" };
    format!(
        "--mount=type=bind,\"source={}\",\"destination={}\"{access}",
        quoted(source),
        quoted(target)
    )
}
