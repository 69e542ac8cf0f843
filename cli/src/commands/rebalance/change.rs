//! Putting `--to` in force, and the checks that keep a typing error from changing a live fleet.

use anyhow::{Result, bail, ensure};
use memshard::{Builder, Client};
use memshard_ring::Placement;

use crate::connection::{connect, layout};
use crate::roster::{describe, is_same_layout};

pub struct Change {
    pub from: Placement,
    pub to: Placement,
}

impl Change {
    /// A client that follows the roster and cannot change it.
    pub async fn observe(&self, builder: &Builder) -> Result<Client> {
        // First, since a client writes to tell whether two addresses are one machine.
        self.check_names()?;
        self.connect(builder.clone().passive(true)).await
    }

    /// Whether an owned fleet has yet to make this change. Any third layout is an error: a client
    /// that takes part would remove the servers that it lacks, without asking the other processes.
    pub fn is_pending(&self, observer: &Client) -> Result<bool> {
        let in_force = observer.placement();
        if is_same_layout(&in_force, &self.to) {
            return Ok(false);
        }
        ensure!(
            is_same_layout(&in_force, &self.from),
            "the layout in force is neither --from nor --to, so nothing was changed; it is {}. \
             Correct the lists, or give the application's --fleet",
            describe(&in_force)
        );
        Ok(true)
    }

    /// A client under which `--to` is in force.
    pub async fn make(&self, builder: &Builder) -> Result<Client> {
        let client = self.connect(builder.clone()).await?;
        let in_force = client.placement();
        if !is_same_layout(&in_force, &self.to) {
            client.close().await;
            bail!(
                "--to is not in force, because other processes still have another list; no key \
                 was touched, and the fleet stays with {}. Give every process the new list, and \
                 run this again",
                describe(&in_force)
            );
        }
        Ok(client)
    }

    async fn connect(&self, builder: Builder) -> Result<Client> {
        connect(builder.previous(layout(&self.from)), &self.to).await
    }

    /// A roster knows a server by its name alone, so it would see nothing to move.
    fn check_names(&self) -> Result<()> {
        for old in self.from.servers() {
            let new = self.to.servers().iter().find(|new| new.id() == old.id());
            ensure!(
                new.is_none_or(|new| new.endpoints() == old.endpoints()),
                "{} has one address in --from and another in --to; keys move only between \
                 names, so give the new machine a name of its own",
                old.id()
            );
        }
        Ok(())
    }
}
