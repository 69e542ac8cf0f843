//! The stub, checked against real memcached and independent clients.

mod comparison;
mod faults;
mod features;
mod other_clients;
mod sequences;

use memshard_stub::{Builder, Stub};
use memshard_tests::RawConnection;

async fn start(builder: Builder) -> (Stub, RawConnection) {
    let stub = builder.start().await.unwrap();
    let raw = RawConnection::open(stub.address()).await;
    (stub, raw)
}
