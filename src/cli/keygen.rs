//! `tideover keygen`: a self-signed certificate and its key, for an origin's link.

use std::{
    fs::{self, OpenOptions},
    io::{self, Write},
    path::{Path, PathBuf},
};

use super::error::CliResult;

#[derive(clap::Args)]
pub struct Keygen {
    /// The folder for cert.pem and key.pem; made if missing
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

impl Keygen {
    pub fn run(&self) -> CliResult {
        let (cert, key) = write(&self.folder)?;
        println!("wrote {}: give it to the edges, as link.trust", cert.display());
        println!("wrote {}: keep it on the origin", key.display());
        Ok(())
    }
}

/// Returns the paths of the certificate and the key.
pub fn write(folder: &Path) -> CliResult<(PathBuf, PathBuf)> {
    let (cert, key) = (folder.join("cert.pem"), folder.join("key.pem"));
    if let Some(existing) = [&key, &cert].into_iter().find(|path| path.symlink_metadata().is_ok()) {
        let existing = existing.display();
        return Err(format!("{existing} exists, and edges may trust it: move it away first").into());
    }
    // An edge pins the certificate itself, so these names matter only for trying out wss.
    let names = ["localhost", "127.0.0.1", "::1"].map(String::from);
    // rcgen's default, P-384, takes many times as long to sign each handshake.
    let key_pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::new(names)?.self_signed(&key_pair)?;
    fs::create_dir_all(folder)
        .and_then(|()| create(&key, &key_pair.serialize_pem(), true))
        .and_then(|()| create(&cert, &certificate.pem(), false))
        .map_err(|error| format!("cannot write to {}: {error}", folder.display()))?;
    Ok((cert, key))
}

fn create(path: &Path, text: &str, private: bool) -> io::Result<()> {
    let mut options = OpenOptions::new();
    if private {
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    options.write(true).create_new(true).open(path)?.write_all(text.as_bytes())
}
