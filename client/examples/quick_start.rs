//! The basics, on two in-process stubs: `cargo run -p memshard --example quick_start`.

use memshard::{Client, Ttl};
use memshard_stub::Cluster;

async fn render() -> std::io::Result<String> {
    Ok("<h1>Hello</h1>".to_owned())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let servers = Cluster::start(2).await?;
    let cache = Client::connect(servers.addresses()).await?;

    cache.set("greeting", "hello", Ttl::secs(60)).await?;
    let greeting: Option<String> = cache.get("greeting").await?;
    assert_eq!(greeting.as_deref(), Some("hello"));

    // However many callers miss at once, one of them renders.
    let page: String = cache.fetch("page", Ttl::secs(60), render).await?;
    let visits = cache.incr_or_create("visits", 1, Ttl::secs(3600)).await?;
    println!("visit {visits}: {page}");
    Ok(())
}
