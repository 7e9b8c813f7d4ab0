//! Volumes for a container with no sandbox: a link to each from its path below a root.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use farnode_proto::provider::Container;
use rustix::fs::{AtFlags, readlinkat, symlinkat, unlinkat};

use crate::{
    mounts::{MissingParts, Mounts, absolute, open_below},
    ownership::{FileOwner, User},
    state::PodDir,
    volumes::make_dir,
};

/// Where a run with no sandbox has its files.
pub struct BareFiles {
    /// The directory below which it finds its mounts: its `FARNODE_ROOT`.
    pub root: PathBuf,
    /// Its `workingDir`, if it names one that exists.
    pub working_dir: Option<PathBuf>,
}

impl BareFiles {
    /// Links the run's mounts. `user` owns the directories that have to be made in an emptyDir.
    pub fn make(
        dir: &PodDir,
        spec: &Container,
        mounts: &Mounts,
        user: Option<User>,
    ) -> io::Result<Self> {
        let root = dir.run(&spec.name).join("root");
        make_dir(&root, 0o755, FileOwner::default())?;
        link_mounts(mounts, &root, user)?;

        let mut working_dir = None;
        if !spec.working_dir.is_empty() {
            let wanted = absolute(&spec.working_dir);
            mounts.make_working_dir(&wanted, user)?;
            // A directory of a volume is preferred to the machine's of the same path.
            let in_root = root.join(wanted.strip_prefix("/").unwrap_or(&wanted));
            working_dir = [in_root, wanted].into_iter().find(|path| path.is_dir());
        }
        Ok(Self { root, working_dir })
    }
}

/// Links each of a run's mounts from its path below `root`.
fn link_mounts(mounts: &Mounts, root: &Path, user: Option<User>) -> io::Result<()> {
    let linker = Linker {
        mounts,
        root: File::open(root)?,
        user,
    };
    let holds_a_mount = |path: &Path| {
        mounts
            .binds
            .iter()
            .any(|bind| bind.target.starts_with(path))
    };
    for bind in &mounts.binds {
        let mut others = mounts
            .binds
            .iter()
            .filter(|other| other.target != bind.target);
        let has_inner_mount = others.any(|other| other.target.starts_with(&bind.target));
        if bind.is_untrusted || !has_inner_mount {
            linker.link(&bind.source, &bind.target)?;
            continue;
        }

        // This volume is linked entry by entry. If the inner mount's link were put into the volume
        // itself, it would show in every container that has the volume.
        for entry in fs::read_dir(&bind.source)? {
            let entry = entry?;
            let target = bind.target.join(entry.file_name());
            if !holds_a_mount(&target) {
                linker.link(&entry.path(), &target)?;
            }
        }
    }
    Ok(())
}

struct Linker<'a> {
    mounts: &'a Mounts,
    root: File,
    user: Option<User>,
}

impl Linker<'_> {
    /// Makes one link: inside the innermost emptyDir that holds `target`, or else below the root.
    fn link(&self, source: &Path, target: &Path) -> io::Result<()> {
        let binds = self.mounts.binds.iter().rev();
        let mut empty_dirs = binds.filter(|outer| outer.is_untrusted && outer.target != target);
        let enclosing =
            empty_dirs.find_map(|outer| Some((outer, target.strip_prefix(&outer.target).ok()?)));
        let (base, rest, owner) = match enclosing {
            Some((outer, rest)) => (&outer.handle, rest, self.user),
            None => (&self.root, target.strip_prefix("/").unwrap_or(target), None),
        };
        let parent = open_below(
            base,
            rest.parent().unwrap_or(rest),
            MissingParts::directories(owner),
        )?;
        let name = rest.file_name().unwrap_or_default();

        // An earlier run's link and an empty directory make way, but never the pod's data.
        let is_link = readlinkat(&parent, name, Vec::new()).is_ok();
        let removal = if is_link {
            AtFlags::empty()
        } else {
            AtFlags::REMOVEDIR
        };
        let _ = unlinkat(&parent, name, removal);
        symlinkat(source, &parent, name)
            .map_err(|error| io::Error::other(format!("cannot link {}: {error}", target.display())))
    }
}
