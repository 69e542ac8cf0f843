//! One row: store, read, add servers, read again, and tidy up.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use memshard::{Builder, Bytes, Client, Ttl};
use memshard_ring::{Placement, Scheme, Tally};

use super::report::Row;
use crate::connection::{closing, connect, connect_directly, layout};
use crate::runtime::Interrupt;
use crate::testbed::Testbed;

const BATCH_KEYS: u32 = 4096;
/// No key here has this tag, so it moves none. But it changes the fingerprint, which names a
/// handover's marker: an application that is changing the same list is left undisturbed.
const PRIVATE_TAG: &str = "^`";

/// Told the fraction of the row that is done, and what is going on.
type Show<'a> = &'a dyn Fn(f64, &str);

pub struct Experiment<'a> {
    pub testbed: &'a Testbed,
    pub builder: Builder,
    pub prefix: String,
    /// How many of the testbed's servers are there from the start.
    pub servers: usize,
    pub keys: u32,
}

struct Trial<'a> {
    experiment: &'a Experiment<'a>,
    from: Placement,
    to: Placement,
    handover: bool,
    /// Part of each value, so that one from another row cannot pass for a hit.
    mark: u32,
    show: Show<'a>,
}

impl Experiment<'_> {
    pub async fn run(
        &self,
        scheme: &Scheme,
        handover: bool,
        interrupt: &mut Interrupt,
        show: Show<'_>,
    ) -> Result<Row> {
        let tag = Some(PRIVATE_TAG.parse()?);
        let to = self.testbed.placement(scheme)?.with_hash_tag(tag);
        let first = to.servers()[..self.servers].to_vec();
        let trial = Trial {
            experiment: self,
            from: Placement::new(scheme.clone(), first)?.with_hash_tag(tag),
            to,
            handover,
            mark: fastrand::u32(..),
            show,
        };
        let mut builder = self.builder.clone();
        if handover {
            builder = builder.handover(self.lifetime());
        }
        let client = connect(builder, &trial.from).await?;
        let row = closing(&client, interrupt.guard(trial.measure(&client))).await;
        // This also finds an old server that died midway, which a handover takes for misses.
        let tidied = trial.tidy_up().await;
        row.and_then(|row| tidied.map(|()| row))
    }

    /// Short, yet long enough for slow servers.
    fn lifetime(&self) -> Duration {
        Duration::from_secs(u64::from(120 + self.keys / 1000))
    }

    /// The multiplier scatters the numbers, since some schemes hash counting keys badly.
    fn key(&self, index: u32) -> String {
        format!("{}{:08x}", self.prefix, index.wrapping_mul(0x9E37_79B1))
    }

    fn batches(&self) -> impl Iterator<Item = Range<u32>> {
        let starts = (0..self.keys).step_by(BATCH_KEYS as usize);
        starts.map(|start| start..self.keys.min(start + BATCH_KEYS))
    }
}

impl Trial<'_> {
    async fn measure(&self, client: &Client) -> Result<Row> {
        let experiment = self.experiment;
        let mut tally = Tally::new(&self.from, &self.to);
        for batch in experiment.batches() {
            self.report(0, "storing", batch.start);
            let keys: Vec<_> = batch.clone().map(|index| experiment.key(index)).collect();
            keys.iter().try_for_each(|key| tally.add(key.as_bytes()))?;
            let entries = keys.iter().zip(batch.map(|index| self.value(index)));
            for stored in client
                .set_many(entries, Ttl::from(experiment.lifetime()))
                .await
            {
                stored?;
            }
        }
        let before = self.hit_rate(client, 1, "reading").await?;
        client.set_servers(layout(&self.to)).await?;
        let earlier_reads = reads_by_server(client);
        let after = self.hit_rate(client, 2, "reading after the change").await?;

        let reads = reads_by_server(client).into_iter().zip(earlier_reads);
        let most_reads = reads.map(|(now, earlier)| now - earlier).max().unwrap_or(0);
        let plan = tally.plan();
        Ok(Row {
            scheme: self.to.scheme().name().to_owned(),
            handover: self.handover,
            before,
            after,
            moved: plan.moved,
            ideal_moved: plan.ideal_moved,
            busiest_share: most_reads as f64 / f64::from(experiment.keys),
            ideal_busiest_share: plan
                .after
                .iter()
                .map(|share| share.ideal)
                .fold(0.0, f64::max),
        })
    }

    async fn hit_rate(&self, client: &Client, pass: u32, step: &str) -> Result<f64> {
        let (experiment, mut hits) = (self.experiment, 0);
        for batch in experiment.batches() {
            self.report(pass, step, batch.start);
            let keys = batch.clone().map(|index| experiment.key(index));
            for (index, found) in batch.zip(client.get_many::<Bytes>(keys).await) {
                let Some(value) = found? else { continue };
                let is_right = value == self.value(index)[..];
                ensure!(is_right, "{} has a wrong value", experiment.key(index));
                hits += 1;
            }
        }
        Ok(f64::from(hits) / f64::from(experiment.keys))
    }

    fn value(&self, index: u32) -> [u8; 8] {
        (u64::from(self.mark) << 32 | u64::from(index)).to_be_bytes()
    }

    fn report(&self, pass: u32, step: &str, keys_done: u32) {
        let passes = f64::from(pass) + f64::from(keys_done) / f64::from(self.experiment.keys);
        (self.show)(passes / 3.0, step);
    }

    /// Goes on after a failure, so that one dead server leaves nothing on the others.
    async fn tidy_up(&self) -> Result<()> {
        (self.show)(1.0, "tidying up");
        let experiment = self.experiment;
        let mut held = vec![Vec::new(); self.to.servers().len()];
        if experiment.testbed.stub_count() < held.len() {
            for index in 0..experiment.keys {
                let key = experiment.key(index);
                let (old, new) = (
                    self.from.owner(key.as_bytes())?,
                    self.to.owner(key.as_bytes())?,
                );
                held[old].push(index);
                if self.handover && new != old {
                    held[new].push(index);
                }
            }
        }
        let mut result = Ok(());
        for (server, held) in held.iter().enumerate() {
            match experiment.testbed.stub(server) {
                Some(stub) => stub.restart(),
                None => result = result.and(self.delete_from(server, held).await),
            }
        }
        result
    }

    async fn delete_from(&self, server: usize, held: &[u32]) -> Result<()> {
        let address = &self.to.servers()[server].endpoints()[0].address;
        let client = connect_directly(&self.experiment.builder, address).await?;
        closing(&client, async {
            for batch in held.chunks(BATCH_KEYS as usize) {
                let keys = batch.iter().map(|&index| self.experiment.key(index));
                for deleted in client.delete_many(keys).await {
                    deleted?;
                }
            }
            // The client's marker of a handover never expires.
            let marker = format!("memshard:own:change:{}", self.from.fingerprint());
            client.delete(marker).await?;
            Ok(())
        })
        .await
    }
}

fn reads_by_server(client: &Client) -> Vec<u64> {
    let servers = client.snapshot().into_iter();
    servers.map(|server| server.hits + server.misses).collect()
}
