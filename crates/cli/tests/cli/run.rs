use std::fs::{self, File};
use std::io::Read;

use serde_json::json;
use tempfile::TempDir;

use crate::support::{Anekit, anekit};

const PROGRAM: &str = r#"program(1.3)
[buildInfo = dict<string, string>({{"coremlc-version", "3505.4.1"}})]
{
    func main<ios18>(tensor<fp16, [1, 2, 1, 3]> x, tensor<fp16, [1, 2, 1, 1]> gain) {
        tensor<fp16, [1, 2, 1, 3]> y = mul(x = x, y = gain)[name = string("y")];
    } -> (y);
}
"#;
const INPUTS: &str = "--input x=x.npy --input gain=gain.npy";
const PRODUCT: [f64; 6] = [2.0, 4.0, 6.0, -2.0, -2.5, -3.0];

fn npy_with_header(header: &str, values: &[f32]) -> Vec<u8> {
    let mut bytes =
        [&b"\x93NUMPY\x01\x00"[..], &(header.len() as u16).to_le_bytes(), header.as_bytes()].concat();
    bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    bytes
}

pub fn npy(code: &str, shape: &str, values: &[f32]) -> Vec<u8> {
    npy_with_header(&format!("{{'descr': {code}, 'fortran_order': False, 'shape': ({shape}), }}\n"), values)
}

/// A folder that holds the program and good inputs for it.
struct Workspace(TempDir);

impl Workspace {
    fn new() -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        workspace.write("scale.mil", PROGRAM);
        workspace.write("x.npy", npy("'<f4'", "1, 2, 1, 3", &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
        workspace.write("gain.npy", npy("'<f4'", "1, 2, 1, 1", &[2.0, -0.5]));
        workspace
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    fn anekit(&self, words: &str) -> Anekit {
        anekit(words).within(&self.0)
    }

    fn run_on_cpu(&self, words: &str) -> Anekit {
        self.anekit("run scale.mil --device cpu").words(words)
    }
}

#[test]
fn json_holds_the_outputs_from_a_file_or_a_compiled_folder() {
    let workspace = Workspace::new();
    let plan = workspace.anekit("compile scale.mil -o compiled --placement engine").json();
    assert_eq!(plan["entries"]["main"]["dispatches"], 1);
    for model in ["scale.mil --placement engine", "scale.mil --as-is", "compiled --repeat 3"] {
        for device in ["cpu", "sim"] {
            let result = workspace.anekit(&format!("run {model} --device {device} {INPUTS}")).json();
            assert_eq!(result["device"], device);
            let y = json!({"dtype": "fp16", "shape": [1, 2, 1, 3], "values": PRODUCT});
            assert_eq!(result["outputs"], json!({"y": y}), "{model} on {device}");
            assert!(result["median_ms"].as_f64().unwrap() >= 0.0);
        }
    }
}

#[test]
fn a_program_saved_on_windows_runs() {
    let workspace = Workspace::new();
    workspace.write("scale.mil", format!("\u{feff}{}", PROGRAM.replace('\n', "\r\n")));
    let printed = workspace.run_on_cpu(INPUTS).exits(0);
    assert_eq!(printed.stdout.lines().next(), Some("y: fp16 [1, 2, 1, 3] = 2, 4, 6, -2, -2.5, -3"));
}

#[test]
fn an_output_file_takes_the_values() {
    let workspace = Workspace::new();
    let result = workspace.run_on_cpu(INPUTS).words("--output out.npz").json();
    assert_eq!(result["outputs"], json!({"y": {"dtype": "fp16", "shape": [1, 2, 1, 3]}}));
    let mut archive = zip::ZipArchive::new(File::open(workspace.0.path().join("out.npz")).unwrap()).unwrap();
    let mut array = Vec::new();
    archive.by_name("y.npy").unwrap().read_to_end(&mut array).unwrap();
    assert!(
        array.ends_with(&[0x4000, 0x4400, 0x4600, 0xc000, 0xc100, 0xc200].map(u16::to_le_bytes).concat())
    );

    workspace.run_on_cpu(INPUTS).words("--output absent/out.npz").fails(2, &["cannot write absent/out.npz"]);
}

#[test]
fn headers_from_other_writers_are_read() {
    let workspace = Workspace::new();
    for header in [
        r#"{"shape":(1,2,1,1,),"fortran_order":False,"descr":"<f4"}"#,
        "{'descr': '<f4', 'shape': (1L, 2L, 1L, 1L), 'fortran_order': True}    \n",
    ] {
        workspace.write("gain.npy", npy_with_header(header, &[2.0, -0.5]));
        assert_eq!(workspace.run_on_cpu(INPUTS).json()["outputs"]["y"]["values"], json!(PRODUCT));
    }
}

#[test]
fn a_bad_array_is_named_with_its_fault() {
    let workspace = Workspace::new();
    for (content, fault) in [
        (Vec::new(), "truncated"),
        (b"1.0, 2.0, 3.0\n".to_vec(), "not a plain .npy array"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), "header is too long"),
        (npy("'<f4'", "2,", &[])[..30].to_vec(), "truncated"),
        (npy("'<f4'", "2,", &[1.0]), "truncated"),
        (npy("'<f4'", "2,", &[1.0; 3]), "left over"),
        (npy("'<f4'", "-2,", &[]), "not a plain .npy array"),
        (npy("'<f4'", "4294967296, 4294967296", &[]), "limit of 4 GiB"),
        (npy("'<c8'", "1,", &[1.0; 2]), "its type is <c8"),
        (npy("[('a', '<f4')]", "1,", &[1.0]), "not a plain .npy array"),
    ] {
        workspace.write("gain.npy", content);
        workspace.run_on_cpu(INPUTS).fails(2, &["gain.npy", fault]);
    }
}

#[test]
fn inputs_must_match_the_program() {
    let workspace = Workspace::new();
    workspace.write("huge.npy", npy("'<f4'", "1, 2, 1, 1", &[1.0, 1e6]));
    for (inputs, phrases) in [
        ("-i x=x.npy", ["`gain`", "missing"]),
        ("-i x=x.npy -i scale=gain.npy", ["no input `scale`", "x, gain"]),
        ("-i x=gain.npy -i gain=gain.npy", ["[1, 2, 1, 3]", "[1, 2, 1, 1]"]),
        ("-i x=x.npy -i x=x.npy -i gain=gain.npy", ["`x`", "twice"]),
        ("-i x=x.npy -i gain=huge.npy", ["1000000", "fp16 cannot represent"]),
        ("-i x=absent.npy", ["cannot read", "absent.npy"]),
        ("-i x.npy", ["which input", "NAME=x.npy"]),
        ("-i scale.mil", ["scale.mil", "not a whole .npz file"]),
    ] {
        workspace.run_on_cpu(inputs).fails(2, &phrases);
    }
}

#[test]
fn a_syntax_error_shows_its_line() {
    let workspace = Workspace::new();
    workspace.write("scale.mil", PROGRAM.replace("y = gain", "y gain"));
    workspace.run_on_cpu(INPUTS).fails(2, &["scale.mil", "y gain"]);
}

#[test]
fn a_profile_gives_the_time_of_each_op() {
    let workspace = Workspace::new();
    let printed = workspace
        .anekit(&format!("run scale.mil {INPUTS} --device cpu --repeat 3 --profile --json"))
        .exits(0);
    assert!(printed.stderr.contains("3  mul y"), "{}", printed.stderr);
    let profile = &printed.json()["profile"];
    assert_eq!((&profile["ops"][0]["op"], &profile["ops"][0]["calls"]), (&json!("mul"), &json!(3)));
    assert!(profile["ops"][0]["ms"].as_f64().unwrap() < profile["total_ms"].as_f64().unwrap());
}
