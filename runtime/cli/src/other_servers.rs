//! What users of other inference servers type. Each such flag is refused with the name of Sinter's own.

use std::ffi::OsString;

use clap::Command;

const AUTOMATIC_OFFLOAD: &str = "leave it out, as Sinter puts on the GPU what fits and keeps other experts in host \
                                 memory; --vram-limit caps that, and --device cpu uses no GPU";

/// Names, separated by spaces, and the flag of Sinter's that does their job.
const RENAMED: &[(&str, &str)] = &[
    ("--ctx-size --max-model-len", "--max-context"),
    ("-np --parallel --max-num-seqs", "--max-running-requests"),
    ("-b --batch-size -ub --ubatch-size --max-num-batched-tokens", "--prefill-chunk"),
    ("-t --threads -tb --threads-batch", "--cpu-threads"),
    ("-a --alias", "--served-model-name"),
    ("-n --predict --n-predict", "--max-output-tokens"),
    ("-n --predict --n-predict", "--max-tokens"),
    ("-p", "--prompt"),
    ("-sys --system-prompt", "--system"),
    ("--temp", "--temperature"),
    ("--repeat-penalty", "--repetition-penalty"),
    ("--enable-log-requests", "--log-requests"),
    ("-s", "--seed"),
    ("-ctk -ctv --cache-type-k --cache-type-v", "--kv-cache-dtype"),
    ("-mg --main-gpu -dev", "--gpu"),
    ("--gpu-memory-utilization", "--memory-ratio"),
    ("--no-mmproj", "--text-model-only"),
    ("-cram --cache-ram --swap-space", "--prefix-cache-mib"),
    ("--slot-save-path", "--prefix-cache-dir"),
    ("--chat-template-file", "--chat-template"),
    ("--chat-template-kwargs", "--default-chat-template-kwargs"),
    ("--reasoning-budget", "--thinking-budget"),
    ("--allowed-origins", "--cors-origins"),
    ("--media-path", "--allowed-local-media-path"),
    ("--sleep-idle-seconds", "--unload-after"),
    ("--draft --draft-n --draft-max --num-speculative-tokens --speculative-config --spec-type", "--speculate"),
];

/// Names for which more needs saying.
const REMEDIES: &[(&str, &str)] = &[
    ("-hf -hfr --hf-repo -hff --hf-file", "give the id as the model, as in OWNER/NAME:Q4_K_M"),
    ("--revision", "put it after the model's id, as in OWNER/NAME@REVISION"),
    ("-hft --hf-token", "set HF_TOKEN"),
    ("--download-dir", "set HF_HUB_CACHE"),
    ("--offline", "set HF_HUB_OFFLINE=1"),
    ("--api-key-file", "set SINTER_API_KEY, or use --api-key"),
    ("-ngl --gpu-layers --n-gpu-layers -ot --override-tensor --cpu-offload-gb -fit --fit", AUTOMATIC_OFFLOAD),
    ("-cmoe --cpu-moe -ncmoe --n-cpu-moe", "use --moe-strategy offload, hybrid or cpu, with --moe-cache-mem for a cap"),
    ("-ts --tensor-split -sm --split-mode -pp --pipeline-parallel-size", "use --gpu 0,1, and --layer-split for shares"),
    ("-tp", "Sinter has no tensor parallelism. To use several GPUs, split the layers among them with --gpu 0,1"),
    ("-dp --data-parallel-size", "start a server for each GPU, as scripts/replicas.sh does"),
    ("-md --model-draft", "use --speculate, which drafts with the checkpoint's own head"),
    ("-mm --mmproj", "leave it out, as an mmproj file beside the model is found by its name"),
    ("-q --quantization", "leave it out, as the checkpoint says how it is stored; --quantize re-encodes it"),
    ("--load-format", "leave it out, as the files show their format; --dummy-weight gives random weights"),
    ("--no-enable-prefix-caching --no-cache-prompt", "use --prefix-cache-mib 0"),
    ("--override-generation-config", "use --temperature, --top-p, --top-k and the like"),
    (
        "-fa --flash-attn --jinja -cb --cont-batching --metrics --cache-reuse --enable-prefix-caching \
         --enable-chunked-prefill --enable-auto-tool-choice",
        "leave it out, as Sinter always does this",
    ),
    (
        "--mlock --mmap --no-mmap",
        "leave it out, as Sinter chooses what to map and to pin; --ram-limit and --pin-limit cap that",
    ),
    ("--enforce-eager --no-warmup --no-context-shift", "leave it out, as Sinter needs no such switch"),
    ("--context-shift --keep", "leave it out, as Sinter never drops tokens; a prompt that is too long is refused"),
    (
        "--rope-scaling --rope-scale --rope-theta --rope-freq-base --rope-freq-scale --yarn-orig-ctx",
        "set rope_scaling or rope_theta in a copy of the checkpoint's config.json",
    ),
    ("--lora --lora-scaled --enable-lora --lora-modules", "merge the adapter into the weights, as Sinter loads none"),
    ("--embedding --embeddings --reranking --pooling --task --runner", "leave it out, as Sinter only generates text"),
    (
        "--ssl-keyfile --ssl-certfile --ssl-key-file --ssl-cert-file",
        "put a reverse proxy in front, as Sinter has no TLS",
    ),
    ("--reasoning-format", "leave it out, as the chat template shows how the model reasons"),
    (
        "--limit-mm-per-prompt --language-model-only",
        "--text-model-only leaves images out, and --image-max-tokens caps each",
    ),
    ("-v --verbose", "`sinter serve --log-requests` logs each request in full"),
    ("-s --seed", "leave it out; a request to a server takes its own `seed`"),
    (
        "--disable-log-requests --no-enable-log-requests",
        "leave it out, as Sinter logs no prompts unless it is asked to",
    ),
    (
        "--grammar --grammar-file --json-schema -j --json-schema-file",
        "send the grammar or the schema with each request",
    ),
    (
        "--mirostat --mirostat-lr --mirostat-ent --typical --samplers --dry-multiplier --xtc-probability \
         --dynatemp-range --top-n-sigma --repeat-last-n",
        "leave it out; Sinter samples with --temperature, --top-k, --top-p, --min-p and the three penalties",
    ),
    ("--block-size", "leave it out, as the KV cache's pages have a fixed size"),
    ("-cnv --conversation -i --interactive", "leave it out; `sinter chat` converses unless it has a --prompt"),
    ("--trust-remote-code", "leave it out, as Sinter runs no code from a checkpoint"),
];

/// Flags of Sinter's, with a value that means something only to those servers.
const VALUES: &[(&str, &str, &str)] = &[
    ("-c --max-context", "0", "give a length such as 128k, or leave the flag out for one that fits"),
    ("--top-k", "-1", "0 switches it off"),
    ("--thinking-budget", "-1", "leave the flag out for no limit"),
    ("--max-tokens", "-1", "leave the flag out for no limit"),
];

/// Commands, and what does their job.
const COMMANDS: &[(&str, &str)] = &[("run", "use `sinter chat MODEL`"), ("show", "use `sinter inspect MODEL`")];

/// This looks at the words before clap does, which would read `-ctk` as `-c tk`, and `-hf` as a call for help.
pub(crate) fn remedy(command: &Command, words: &[OsString]) -> Option<String> {
    if let Some((name, remedy)) =
        COMMANDS.iter().find(|row| command.has_subcommands() && words.get(1).is_some_and(|word| word == row.0))
    {
        return Some(format!("Sinter does not have `{name}`: {remedy}"));
    }
    let has = |flag: &str| {
        let mut names = command.get_arguments().flat_map(|arg| {
            let long = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
            long.map(|name| format!("--{name}")).chain(arg.get_short().map(|letter| format!("-{letter}")))
        });
        names.any(|name| name == flag)
    };
    let own = words.iter().take_while(|word| *word != "--").filter_map(|word| word.to_str());
    for pair in Vec::from_iter(own.clone().flat_map(|word| word.splitn(2, '='))).windows(2) {
        let is_typed = |row: &&(&str, &str, &str)| row.0.split(' ').any(|name| name == pair[0]) && row.1 == pair[1];
        if let Some((.., remedy)) = VALUES.iter().find(is_typed).filter(|_| has(pair[0])) {
            return Some(format!("Sinter does not take `{}`: {remedy}", pair.join(" ")));
        }
    }
    let flags = own.filter_map(|word| word.split('=').next());
    flags.filter(|flag| flag.starts_with('-') && !has(flag)).find_map(|flag| {
        // Those servers take underscores for hyphens.
        let spelling = flag.replace('_', "-");
        let is_named = |row: &&(&str, &str)| row.0.split(' ').any(|name| name == spelling);
        let renamed = RENAMED.iter().filter(is_named).find(|row| has(row.1)).map(|row| format!("use {}", row.1));
        let remedy = renamed.or_else(|| Some(REMEDIES.iter().find(is_named)?.1.into()))?;
        Some(format!("Sinter does not have `{flag}`: {remedy}"))
    })
}
