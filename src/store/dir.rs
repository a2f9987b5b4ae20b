//! The store's directory and the files in it. Clients use this too, so it opens no database.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::Result;
use crate::error::Context;

#[derive(Clone, Debug)]
pub struct StoreDir(PathBuf);

impl StoreDir {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Makes the directory, private to the user and invisible to git wherever it is.
    pub fn create(&self) -> Result<()> {
        let made = fs::create_dir_all(self.0.parent().unwrap_or(&self.0))
            .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(&self.0))
            .and_then(|()| fs::write(self.0.join(".gitignore"), "*\n"));
        made.context(format_args!("create {}", self.0.display()))
    }

    /// The identity is written last, so a store without one holds nothing.
    pub fn is_joined(&self) -> bool {
        self.identity().exists()
    }

    pub fn identity(&self) -> PathBuf {
        self.0.join("identity.json")
    }

    pub fn settings(&self) -> PathBuf {
        self.0.join("settings.json")
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("bus.db")
    }

    pub fn log(&self) -> PathBuf {
        self.0.join("node.log")
    }

    pub fn blobs(&self) -> PathBuf {
        self.0.join("blobs")
    }

    /// Where damaged databases were moved.
    pub fn set_aside(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"damaged-"))
            .map(|entry| entry.path().display().to_string())
            .collect()
    }

    /// Ids of requests whose outcome a client could not learn.
    pub fn unsure(&self) -> PathBuf {
        self.0.join("unsure")
    }

    /// The key that a node joins with, kept until it is admitted so that a retry needs no new ticket.
    pub fn joining_key(&self) -> PathBuf {
        self.0.join("joining.json")
    }

    /// A symbolic link to the running node's socket, whose own path must be short.
    pub fn socket_link(&self) -> PathBuf {
        self.0.join("socket")
    }

    /// How the name of this store's socket starts. A copy of the store has another inode, so it
    /// never follows the copied link to the original's node.
    pub fn socket_prefix(&self) -> io::Result<String> {
        fs::metadata(&self.0).map(|metadata| format!("{:x}-{:x}-", metadata.dev(), metadata.ino()))
    }

    /// The socket that this store's node last listened on.
    pub fn socket(&self) -> io::Result<PathBuf> {
        let (socket, prefix) = (fs::read_link(self.socket_link())?, self.socket_prefix()?);
        let ours = socket.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()));
        if ours { Ok(socket) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    /// Held by the node for as long as it runs.
    pub fn node_lock(&self) -> Result<File> {
        self.lock_file("node.lock")
    }

    /// Waits for, and holds until dropped, the sole right to start or enrol this store's node.
    pub fn lock_for_setup(&self) -> Result<File> {
        let file = self.lock_file("setup.lock")?;
        file.lock().context(format_args!("lock {}", self.0.display()))?;
        Ok(file)
    }

    fn lock_file(&self, name: &str) -> Result<File> {
        let path = self.0.join(name);
        File::options()
            .create(true)
            .truncate(false)
            .read(true)
            .write(true)
            .open(&path)
            .context(format_args!("open {}", path.display()))
    }
}

/// Replaces a file with a private one, durably, so that a crash leaves the old contents or the new.
pub fn write_atomically(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> io::Result<()> {
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(contents)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(dir)?.sync_all()
    };
    write().context(format_args!("write {}", path.display()))
}

/// How long ago a file was last written.
pub fn age(path: &Path) -> Option<Duration> {
    Some(fs::metadata(path).and_then(|file| file.modified()).ok()?.elapsed().unwrap_or_default())
}

pub fn remove_older(dir: &Path, kept_for: Duration) {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| age(path) > Some(kept_for)).for_each(|path| drop(fs::remove_file(path)));
}
