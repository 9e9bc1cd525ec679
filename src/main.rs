// It takes a sixth less time for each message than glibc's, and musl's is slower still.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    tideover::cli::main()
}
