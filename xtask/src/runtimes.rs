//! Our test programs for third-party runtimes, which those runtimes' own tools build and sign.

use crate::steps::Step;
use crate::{Project, build};
use anyhow::Result;
use std::path::{Path, PathBuf};
use xshell::{Cmd, Shell, cmd};

const KEY: &str = "build/examples/signing-key.pem";
const OUT: &str = "build/compat";
const HOT: &str = "sdk-patches/tests/hotcalls";
const PKEY: &str = "sdk-patches/tests/pkey";
const STRICT: [&str; 4] = ["-O2", "-Wall", "-Wextra", "-Werror"];

/// How Intel's samples link an enclave.
const SDK_ENCLAVE: &str = "-nostdlib -Wl,--whole-archive -lsgx_trts -Wl,--no-whole-archive \
    -Wl,--start-group -lsgx_tstdc -lsgx_tcxx -lsgx_tcrypto -lsgx_tservice -Wl,--end-group \
    -Wl,-Bstatic,-Bsymbolic,--no-undefined,-pie,-eenclave_entry,--export-dynamic \
    -Wl,--defsym,__ImageBase=0,--gc-sections,-z,noexecstack";

/// Builds the programs for each runtime whose variable is set.
pub fn build(project: &Project) -> Result<()> {
    type Commands = for<'a> fn(&'a Shell, &Path) -> Result<Vec<Cmd<'a>>>;
    let sh = &Shell::new()?;
    for (variable, commands) in [("SGX_SDK", with_sdk as Commands), ("GRAMINE", with_gramine)] {
        if let Some(prefix) = std::env::var_os(variable).filter(|it| !it.is_empty()) {
            build::compile(project, "a signing key", &[KEY])?;
            let commands = commands(sh, &PathBuf::from(prefix))?;
            Step::new(&format!("Building the programs for {variable}"), commands).announce()?;
        }
    }
    Ok(())
}

/// The tests of the add-ons, the benchmarks' programs and one to migrate. Those named plain have no
/// HotCalls.
fn with_sdk<'a>(sh: &'a Shell, sdk: &Path) -> Result<Vec<Cmd<'a>>> {
    sh.create_dir(OUT)?;
    sh.create_dir("build/tests/migrate")?;
    let bridge = |edl: String| {
        let folders = ["--trusted-dir", OUT, "--untrusted-dir", OUT];
        let edger = cmd!(sh, "{sdk}/bin/x64/sgx_edger8r --search-path {sdk}/include");
        edger.args(folders).arg(edl)
    };
    let cc = || {
        let cc = cmd!(sh, "cc {STRICT...} -D_GNU_SOURCE -Isdk-patches/pkey");
        cc.args([&format!("-I{OUT}"), &format!("-I{}/include", sdk.display())])
            .arg(format!("-L{}/lib64", sdk.display()))
    };
    let hotcalls = cmd!(sh, "build/bin/nestedsgx hotcalls --calls {HOT}/calls.list");
    let mut commands = vec![
        bridge(format!("{HOT}/Calls.edl")),
        bridge(format!("{PKEY}/Keys.edl")),
        hotcalls.args(["Calls_t.c", "Calls_u.c"].map(|it| format!("{OUT}/{it}"))),
    ];

    for (name, folder, bridge) in [
        ("hotcalls", HOT, "Calls_t_hot"),
        ("plain", HOT, "Calls_t"),
        ("pkey", PKEY, "Keys_t"),
    ] {
        let signed = format!("{OUT}/{name}.signed.so");
        let unsigned = format!("{signed}.unsigned");
        let link = cc().args(["-nostdinc", "-fpie", "-fvisibility=hidden", "-o", &unsigned]);
        let link = link.arg(format!("-I{}/include/tlibc", sdk.display()));
        let link = link.args([format!("{folder}/enclave.c"), format!("{OUT}/{bridge}.c")]);
        commands.push(link.args(SDK_ENCLAVE.split(' ')));
        let sign = cmd!(sh, "{sdk}/bin/x64/sgx_sign sign -key {KEY} -out {signed}");
        let config = "tests/compat/Enclave.config.xml";
        commands.push(sign.args(["-enclave", &unsigned, "-config", config]));
    }

    let hot = format!(
        "{OUT}/Calls_u_hot.c -Isdk-patches/hotcalls/runtime -Wl,--wrap=sgx_destroy_enclave"
    );
    let bench = "bench/hotcalls/calls.c";
    for (program, sources) in [
        ("compat/sdk-hotcalls", format!("{HOT}/hotcalls.c {hot}")),
        ("compat/sdk-hostile", format!("{HOT}/hostile.c {hot}")),
        ("compat/sdk-bench", format!("{bench} {hot}")),
        ("compat/sdk-bench-plain", format!("{bench} {OUT}/Calls_u.c")),
        (
            "compat/sdk-server",
            format!("bench/lending/server.c {OUT}/Calls_u.c"),
        ),
        (
            "compat/sdk-pkey",
            format!("{PKEY}/pkey.c {OUT}/Keys_u.c tests/cases/case.c"),
        ),
        ("tests/migrate/sdk", format!("tests/migrate/sdk.c {hot}")),
    ] {
        let link = cc().args(["-pthread", "-Itests/cases", &format!("-I{HOT}"), "-o"]);
        let link = link
            .arg(format!("build/{program}"))
            .args(sources.split(' '));
        commands.push(link.arg("-lsgx_urts"));
    }
    Ok(commands)
}

/// The probe under a manifest with EDMM and one without, a program to migrate, and Debian's Redis.
fn with_gramine<'a>(sh: &'a Shell, gramine: &Path) -> Result<Vec<Cmd<'a>>> {
    let root = &sh.current_dir();
    let probe = [("static", "false"), ("edmm", "true")];
    let mut commands = Vec::new();
    for (source, program, manifests) in [
        ("tests/compat/probe", "compat/gramine/probe", &probe[..]),
        (
            "tests/migrate/gramine",
            "tests/migrate/gramine/gramine",
            &[("gramine", "false")],
        ),
        (
            "tests/compat/redis",
            "compat/gramine/redis",
            &[("redis", "true")],
        ),
    ] {
        let program = Path::new("build").join(program);
        let folder = &sh.create_dir(program.with_file_name(""))?;
        if sh.path_exists(format!("{source}.c")) {
            commands.push(cmd!(sh, "cc {STRICT...} -pthread -o {program} {source}.c"));
        }
        for (name, edmm) in manifests {
            let tool = |name| cmd!(sh, "env -C {folder} {gramine}/bin/gramine-{name}");
            let (name, template) = (
                format!("{name}.manifest"),
                format!("{source}.manifest.template"),
            );
            let render = tool("manifest").arg(format!("-Dedmm={edmm}"));
            commands.push(render.arg(root.join(template)).arg(&name));
            let sign = tool("sgx-sign").arg("--key").arg(root.join(KEY));
            commands.push(sign.args(["--manifest", &name, "--output", &format!("{name}.sgx")]));
        }
    }
    Ok(commands)
}
