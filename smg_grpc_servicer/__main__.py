from smg_grpc_servicer.cli.main import main

if __name__ == "__main__":
    main()
