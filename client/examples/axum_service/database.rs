//! A stand-in for a database that processes share: a folder with a file for each row.

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

#[derive(Serialize, Deserialize)]
pub struct User {
    pub name: String,
}

#[derive(Clone)]
pub struct Database {
    folder: PathBuf,
}

impl Database {
    pub fn new(folder: PathBuf) -> Database {
        Database { folder }
    }

    pub async fn read(&self, tenant: u64, id: u64) -> io::Result<Option<User>> {
        metrics::counter!("database_reads_total").increment(1);
        let path = self.path(tenant, id);
        match spawn_blocking(|| std::fs::read(path)).await? {
            Ok(row) => Ok(Some(serde_json::from_slice(&row)?)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn write(&self, tenant: u64, id: u64, user: User) -> io::Result<()> {
        let (folder, path) = (self.folder.clone(), self.path(tenant, id));
        let replace = move || {
            let row = NamedTempFile::new_in(folder)?;
            serde_json::to_writer(&row, &user)?;
            row.persist(path)?;
            Ok(())
        };
        spawn_blocking(replace).await?
    }

    fn path(&self, tenant: u64, id: u64) -> PathBuf {
        self.folder.join(format!("{tenant}-{id}.json"))
    }
}
