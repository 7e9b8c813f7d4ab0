//! `farnode images`: lists, imports and prunes a provider's images, whether or not it is running.

use std::{
    fs, io,
    os::unix::fs::{chown, symlink},
    path::{Path, PathBuf},
};

use farnode_core::quantity::Amount;
use farnode_images::{Freed, ImageName, ImageStore, Listing, PullSettings, byte_amount};
use farnode_pod_runner::{state, volumes::User};

use crate::{
    error::{ActionContext, ContainerProviderError},
    layout::{Layout, STATE_VERSION, refuse_foreign},
    node::{Node, id_range::IdRange},
    puller,
};

/// The flags of `farnode images`.
#[derive(Debug, clap::Args)]
pub struct ImagesArgs {
    /// The container provider's state directory. Under `farnode dev --dir DIR`, it is
    /// DIR/containers
    #[arg(long, value_name = "DIR", global = true)]
    state_dir: Option<PathBuf>,

    /// For a state directory that is new: the provider's flag of this name
    #[arg(long, value_name = "FIRST:COUNT", global = true)]
    id_range: Option<IdRange>,

    #[command(subcommand)]
    action: ImagesAction,
}

#[derive(Debug, clap::Subcommand)]
enum ImagesAction {
    /// List the images
    #[command(alias = "ls")]
    List,
    /// Add the images of an OCI layout, or of an archive from `docker save`
    Import {
        /// A directory, or a tar file, gzipped or not; - is standard input
        path: PathBuf,

        /// The name that pods will know the image by [default: the archive's names]
        #[arg(long, value_name = "REF")]
        name: Option<ImageName>,

        /// The most that one image may take, unpacked
        #[arg(long, value_name = "QUANTITY")]
        #[arg(default_value_t = byte_amount(PullSettings::DEFAULT_IMAGE_SIZE_LIMIT))]
        image_size_limit: Amount,
    },
    /// Remove every image that no running pod uses, imported ones too
    Prune,
}

/// What `farnode images` has found or done.
pub enum ImagesOutcome {
    /// The store's images.
    Listed(Vec<Listing>),
    /// The names of the images that were imported.
    Imported(Vec<ImageName>),
    /// What was removed.
    Pruned(Freed),
}

/// Carries out the subcommand. Call it on a runtime that has started no thread yet, since it moves
/// the process into the node's user namespace, for good.
///
/// Only `import` creates a state directory. The others fail if there is none.
pub fn run(mut args: ImagesArgs) -> Result<ImagesOutcome, ContainerProviderError> {
    let Some(dir) = &args.state_dir else {
        return Err(ContainerProviderError::Setup(
            "name the container provider's state directory with --state-dir".to_owned(),
        ));
    };

    let unusable = |error| ContainerProviderError::State(dir.clone(), error);
    refuse_foreign(dir).map_err(unusable)?;
    match &mut args.action {
        ImagesAction::Import { path, .. } => {
            *path = find_archive(path).map_err(ContainerProviderError::setup)?
        }
        ImagesAction::List | ImagesAction::Prune => {
            state::require(dir, STATE_VERSION).map_err(unusable)?
        }
    }

    let layout = Layout(state::initialize(dir, STATE_VERSION).map_err(unusable)?);
    let node = Node::for_files(layout, args.id_range)?;
    match args.action {
        ImagesAction::List => Ok(ImagesOutcome::Listed(enter(&node)?.list()?)),
        ImagesAction::Prune => Ok(ImagesOutcome::Pruned(enter(&node)?.prune()?)),
        ImagesAction::Import {
            path,
            name,
            image_size_limit,
        } => {
            let names = import(&node, &path, name.as_ref(), image_size_limit.whole())?;
            Ok(ImagesOutcome::Imported(names))
        }
    }
}

fn import(
    node: &Node,
    path: &Path,
    name: Option<&ImageName>,
    size_limit: u64,
) -> Result<Vec<ImageName>, ContainerProviderError> {
    let archive = make_readable(node, path).map_err(ContainerProviderError::setup)?;
    let store = enter(node)?;
    store
        .import(&archive.path, name, size_limit)
        .map_err(|error| {
            // The message is to name the user's archive, and not our copy of it.
            let copy = archive.path.to_string_lossy();
            ContainerProviderError::Setup(
                error.to_string().replace(&*copy, &path.to_string_lossy()),
            )
        })
}

/// The absolute path of what the user named, if that exists.
fn find_archive(path: &Path) -> io::Result<PathBuf> {
    if path == Path::new("-") {
        return Ok("/dev/stdin".into());
    }
    let found = fs::metadata(path).and_then(|_| std::path::absolute(path));
    found.cannot(format_args!("read {}", path.display()))
}

/// Becomes the node's root, and opens the store as that user.
fn enter(node: &Node) -> Result<ImageStore, ContainerProviderError> {
    node.access()
        .enter()
        .map_err(ContainerProviderError::setup)?;
    Ok(puller::open_store(&node.layout, node.ids.highest())?)
}

/// An archive at a path where the node's root can read it.
struct ReadableArchive {
    path: PathBuf,
    /// The directory of the copy, if one was made. Dropping it deletes the copy.
    _copy_dir: Option<tempfile::TempDir>,
}

/// Copies the archive for the node's root, if that is another user than the caller.
fn make_readable(node: &Node, path: &Path) -> io::Result<ReadableArchive> {
    let Some(user) = node.ids.other_user() else {
        return Ok(ReadableArchive {
            path: path.to_owned(),
            _copy_dir: None,
        });
    };

    let dir = tempfile::Builder::new()
        .prefix("import-")
        .tempdir_in(node.layout.node())?;
    chown(dir.path(), Some(user.uid), Some(user.gid))?;
    let name = path.file_name().unwrap_or("archive".as_ref());
    let copy = dir.path().join(name);
    copy_for(user, path, &copy).cannot(format_args!("read {}", path.display()))?;
    Ok(ReadableArchive {
        path: copy,
        _copy_dir: Some(dir),
    })
}

/// Copies a file or a tree, and gives the copy to `user`.
fn copy_for(user: User, from: &Path, to: &Path) -> io::Result<()> {
    if from.is_dir() {
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            let copy = to.join(entry.file_name());
            // A link stays a link, since it could lead to a file that only root may read.
            if entry.file_type()?.is_symlink() {
                symlink(fs::read_link(entry.path())?, copy)?;
            } else {
                copy_for(user, &entry.path(), &copy)?;
            }
        }
    } else {
        io::copy(&mut fs::File::open(from)?, &mut fs::File::create_new(to)?)?;
    }
    chown(to, Some(user.uid), Some(user.gid))
}
