"""SGLang's offline Engine. For each line of prompts on its input, it prints the seconds taken."""

import json
import sys
import time

if __name__ == "__main__":
    from sglang import Engine
    from sglang.srt.server_args import prepare_server_args

    engine = Engine(server_args=prepare_server_args(sys.argv[1:]))
    for line in sys.stdin:
        prompts, tokens = json.loads(line)
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        began = time.perf_counter()
        outputs = engine.generate(input_ids=prompts, sampling_params=sampling)
        seconds = time.perf_counter() - began
        assert [each["meta_info"]["completion_tokens"] for each in outputs] == [tokens] * len(
            prompts
        )
        print(f"result: {seconds}", flush=True)
    engine.shutdown()
